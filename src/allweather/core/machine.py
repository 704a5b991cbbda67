"""The machine that the work runs on: its processor, its memory, its speed and its processes."""

import contextlib
import ctypes
import functools
import gc
import math
import os
import platform
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from allweather.core.errors import InputError

CORES = "ALLWEATHER_CORES"
NICENESS = 5  # more would gain little, and leave workers less of a busy machine
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# A process of its own waits for the parent's end, since a child that hangs in C runs no thread.
_GUARD = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.stdin.buffer.read()
time.sleep(float(sys.argv[2]))
(os.kill if sys.platform == "win32" else os.killpg)(int(sys.argv[1]), 9)
"""


def cpu_cores() -> int:
    """Counts the cores that this process may use. A sweep tells its jobs their share."""
    if (share := os.environ.get(CORES, "")).isdigit():
        return max(int(share), 1)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_name() -> str:
    """Names the processor."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def memory_limit() -> float:
    """Returns the bytes of memory of this machine, container or job, or infinity if unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # no limit reads "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Yields the files that may hold a memory limit: of this process's cgroup, and those above."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                if not controllers:
                    yield CGROUPS / folder / "memory.max"
                elif "memory" in controllers.split(","):  # version 1
                    yield CGROUPS / controllers / folder / "memory.limit_in_bytes"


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


@functools.cache
def keep_freed_memory() -> None:
    """Has glibc reuse freed blocks, so that each step does not page its arrays in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 512 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def widen_pipe(pipe: IO[bytes]) -> None:
    """Lets a pipe hold a batch of frames, so that its writer need not wait for its reader."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(PermissionError):  # the user's share of such memory is spent
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)


def give_way() -> None:
    """Lets the parent of this child, which is in the same session, have a core first.

    Linux shares cores out among sessions before it looks at priorities.
    """
    if sys.platform != "win32":
        os.nice(NICENESS)
        # The terminal is not this process group's, and to touch it must not stop the process.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def start_python(
    main: Callable[[], None],
    variables: Mapping[str, str],
    grace: float = 0,
    same_session: bool = False,
    **streams: Any,
) -> Any:
    """Runs a module's function in a fresh interpreter, which reads a pipe. Returns its `Popen`.

    The child inherits no GL or CUDA state, and does not run the user's script again. If this
    process ends first, the child and all that it has started are killed `grace` seconds later.
    """
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {main.__module__} import {main.__name__}"
    child = subprocess.Popen(
        [sys.executable, "-u", "-c", f"{code}; {main.__name__}()", *map(str, sys.path), ""],
        stdin=subprocess.PIPE,
        env={**os.environ, **variables},
        # Ctrl-C is for the parent, which then ends its children.
        start_new_session=not same_session,
        process_group=0 if same_session else None,
        **streams,
    )
    guard = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _GUARD, str(child.pid), str(grace)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )

    def dismiss_guard() -> None:
        with guard:
            child.wait()
            guard.kill()

    threading.Thread(target=dismiss_guard, daemon=True).start()
    return child


def kill_group(leader: int) -> None:
    """Ends a child of `start_python`, with the processes that it has started."""
    if sys.platform == "win32":
        os.kill(leader, signal.SIGTERM)
    else:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
