"""Memory: its limit, its peak, and the garbage collector."""

import contextlib
import gc
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from allweather.core.errors import InputError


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
