"""Importing robosuite, with the patches that it needs on the installed MuJoCo.

Each patch is applied only where the fault shows, and changes no number.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from allweather.envs import requirements
from allweather.envs.mujoco import gl


@functools.cache
def load() -> Any:
    """Returns the module `robosuite`, ready for use."""
    requirements.require("robosuite")
    gl.backend()
    import mujoco

    with _quiet_import():
        robosuite = importlib.import_module("robosuite")
    if _enums_differ_from_numpy(mujoco):
        _compare_joint_types_as_integers(mujoco, robosuite.utils.binding_utils)
    if not hasattr(mujoco.MjData, "qM"):
        _read_mass_matrix_from_data(mujoco, robosuite)
    return robosuite


def mass_matrix_reader(model: Any, data: Any, out: np.ndarray) -> Callable[[], None]:
    """Returns what writes the dense mass matrix to `out`, on either side of the change below."""
    import mujoco

    arguments = (out, data.qM) if hasattr(data, "qM") else (data, out)
    return functools.partial(mujoco.mj_fullM, model, *arguments)


@contextlib.contextmanager
def _quiet_import() -> Iterator[None]:
    """Does without OpenCV, which only its window needs, and keeps the choice of GL backend."""
    absent = "cv2" not in sys.modules and importlib.util.find_spec("cv2") is None
    if absent:
        sys.modules["cv2"] = types.ModuleType("cv2")
    backend = os.environ["MUJOCO_GL"]
    # It advises on optional packages at import, and names its controller file at every build.
    logging.getLogger("robosuite_logs").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        yield
    finally:
        os.environ["MUJOCO_GL"] = backend
        if absent:
            del sys.modules["cv2"]


def _enums_differ_from_numpy(mujoco: Any) -> bool:
    hinge = mujoco.mjtJoint.mjJNT_HINGE
    return np.int32(int(hinge)) not in (hinge,)


def _compare_joint_types_as_integers(mujoco: Any, bindings: Any) -> None:
    kinds = {name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()}
    bindings.mujoco = _changed(mujoco, mjtJoint=types.SimpleNamespace(**kinds))


def _read_mass_matrix_from_data(mujoco: Any, robosuite: Any) -> None:
    """`mjData.qM` is gone, and `mj_fullM` takes the data in its place, before the destination."""
    robosuite.utils.binding_utils.MjData.qM = property(lambda self: self._data)
    robosuite.controllers.parts.controller.mujoco = _changed(
        mujoco, mj_fullM=lambda model, out, data: mujoco.mj_fullM(model, data, out)
    )


def _changed(module: Any, **members: Any) -> Any:
    """A stand-in for a module, so that no one but robosuite sees the change."""
    return types.SimpleNamespace(**vars(module) | members)
