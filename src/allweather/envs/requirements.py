"""The optional simulators: whether they are installed, and in versions that work together."""

import importlib.metadata
import re

from allweather.core.errors import AllweatherError

VERSIONS = {"robosuite": "1.5.2", "robodesk": "1.0.0"}
_HELPERS = {"robosuite": ("numba", "termcolor"), "robodesk": ()}
MUJOCO_FROM, MUJOCO_BEFORE, MUJOCO_TESTED = (3, 8), (5, 0), "4.2.0"

# Their own requirements would downgrade NumPy, and add OpenCV and the old gym.
INSTALL = (
    "Run `make sims` in a checkout. Elsewhere: pip install numba termcolor && pip install "
    f"--no-deps {' '.join(f'{name}=={version}' for name, version in VERSIONS.items())}"
)


def installed(package: str) -> str | None:
    """Returns a package's version, without importing it."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def require(simulator: str) -> None:
    """Refuses a simulator that is missing, or that is not known to run on this MuJoCo."""
    for package in (simulator, *_HELPERS[simulator]):
        if installed(package) is None:
            raise AllweatherError(f"This task needs {package}, which is not installed. {INSTALL}")
    version, mujoco = installed(simulator), installed("mujoco") or "0"
    release = tuple(map(int, re.findall(r"\d+", mujoco)[:2]))
    if version != VERSIONS[simulator] or not MUJOCO_FROM <= release < MUJOCO_BEFORE:
        raise AllweatherError(
            f"{simulator} {version} with MuJoCo {mujoco} is not supported. {simulator} "
            f"{VERSIONS[simulator]} works with MuJoCo {MUJOCO_TESTED}. {INSTALL}"
        )
