"""The simulators: whether they are installed, and in versions that work together."""

import importlib.metadata
import re
import sys

from allweather.core.errors import AllweatherError
from allweather.envs.registry import SIMULATORS, base_name

VERSIONS = {"robosuite": "1.5.2", "robodesk": "1.0.0"}
MUJOCO_FROM, MUJOCO_BEFORE, MUJOCO_TESTED = (3, 8), (5, 0), "4.2.0"
_DEPENDENCIES = {"robosuite": ("numba", "termcolor"), "robodesk": ("dm_control",)}

# Their own requirements would downgrade NumPy, and add OpenCV and the old gym.
_INSTALL_ARMS = (
    "Run `make sims` in a checkout. Elsewhere: pip install numba termcolor && pip install "
    f"--no-deps {' '.join(f'{name}=={version}' for name, version in VERSIONS.items())}"
)
# dm_control requires labmaze, which has no build for Python 3.13, and which no task here uses.
_INSTALL_DM_CONTROL = (
    "Run: pip install dm_control"
    if sys.version_info < (3, 13)
    else f"Run: pip install absl-py dm-env lxml mujoco=={MUJOCO_TESTED} && "
    "pip install --no-deps dm_control==1.0.54"
)


def installed(package: str) -> str | None:
    """Returns a package's version, without importing it."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def require(simulator: str) -> None:
    """Refuses dm_control, robosuite or robodesk if it is missing or may not run on this MuJoCo."""
    for package in (simulator, *_DEPENDENCIES.get(simulator, ())):
        if installed(package) is None:
            fix = _INSTALL_DM_CONTROL if package == "dm_control" else _INSTALL_ARMS
            raise AllweatherError(f"This task needs {package}, which is not installed. {fix}")
    if simulator not in VERSIONS:
        return
    version = installed(simulator)
    mujoco = installed("mujoco") or "0"
    release = tuple(map(int, re.findall(r"\d+", mujoco)[:2]))
    if version != VERSIONS[simulator] or not MUJOCO_FROM <= release < MUJOCO_BEFORE:
        raise AllweatherError(
            f"{simulator} {version} with MuJoCo {mujoco} is not supported. {simulator} "
            f"{VERSIONS[simulator]} works with MuJoCo {MUJOCO_TESTED}. {_INSTALL_ARMS}"
        )


def require_task(task: str) -> None:
    """Refuses a registered task whose simulator `require` would."""
    entry = SIMULATORS.get(base_name(task))
    for simulator in entry.requires if entry else ():
        require(simulator)
