"""The package's version, and what a stored file records about where it came from."""

import contextlib
import platform
from contextvars import ContextVar
from importlib import metadata
from typing import Any

__version__ = "0.1.0"

COMMAND: ContextVar[str] = ContextVar("command", default="(called from Python)")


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
