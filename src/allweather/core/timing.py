"""Timing a function."""

import statistics
import time
from collections.abc import Callable


def seconds_per_call(function: Callable[[], object], budget: float) -> float:
    """Returns the median time of a call, over `budget` seconds of them after a warm-up call."""
    function()
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
