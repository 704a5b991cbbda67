"""The machine that the work runs on: its processor, its memory, its speed and its processes."""

import contextlib
import gc
import math
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from allweather.core.errors import InputError


def cpu_cores() -> int:
    """Counts the cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_name() -> str:
    """Names the processor."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def memory_limit() -> float:
    """Returns the bytes of memory of this machine or container, or infinity if unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def check_fits(what: str, size: int, fix: str) -> None:
    """Refuses `size` bytes if they are over three quarters of the memory."""
    limit = memory_limit()
    if size > 0.75 * limit:
        raise InputError(
            f"{what} would take {size / 2**30:.1f} GiB, over three quarters of the "
            f"{limit / 2**30:.1f} GiB here. {fix}"
        )


def peak_memory() -> int | None:
    """Returns the most bytes that this process has held, where the system tells."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Holds off the garbage collector, for a block in which no finaliser may run."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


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


def start_python(main: Callable[[], None], variables: Mapping[str, str], **streams: Any) -> Any:
    """Runs a module's function in a fresh interpreter, which reads a pipe. Returns its `Popen`.

    The child inherits no GL or CUDA state, and does not run the user's script again.
    """
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {main.__module__} import {main.__name__}"
    return subprocess.Popen(
        [sys.executable, "-u", "-c", f"{code}; {main.__name__}()", *map(str, sys.path), ""],
        stdin=subprocess.PIPE,
        env={**os.environ, **variables},
        start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
        **streams,
    )
