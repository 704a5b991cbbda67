"""What each part of `bench` gives."""

from collections.abc import Callable
from typing import NamedTuple

Timer = Callable[[Callable[[], object]], float]


class Timing(NamedTuple):
    """The milliseconds that a frame takes, and those of the baseline where there is one."""

    name: str
    ms: float
    baseline: str = ""
    baseline_ms: float | None = None
    note: str = ""
