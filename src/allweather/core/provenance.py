"""What a stored file records about where it came from."""

import contextlib
import os
import platform
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path
from typing import Any

from allweather.core.version import __version__

COMMAND: ContextVar[str] = ContextVar("command", default="(called from Python)")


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


def versions() -> dict[str, str]:
    """Lists the versions of the packages that results depend on."""
    found = {"allweather": __version__, "python": platform.python_version()}
    for package in ("torch", "numpy", "mujoco", "dm_control", "gymnasium", "pillow"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def provenance(hardware: str, **facts: Any) -> dict[str, Any]:
    """Joins `facts`, such as the seed and the budget, to the command and the versions."""
    return {"command": COMMAND.get(), **facts, "hardware": hardware, "versions": versions()}
