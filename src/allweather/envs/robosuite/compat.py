"""Importing robosuite, with the patches that it needs on the installed MuJoCo.

Each patch is applied only where the fault shows, and changes no number.
"""

import functools
import importlib.util
import logging
import os
import sys
import types
from typing import Any

import numpy as np

from allweather.envs import requirements
from allweather.envs.mujoco import gl


@functools.cache
def load() -> Any:
    """Returns the module `robosuite`, ready for use."""
    requirements.require("robosuite")
    backend = gl.backend()
    import mujoco

    # It advises on optional packages at import, and names its controller file at every build.
    logging.getLogger("robosuite_logs").addFilter(lambda record: record.levelno >= logging.ERROR)
    # Only its window needs OpenCV.
    lacks_cv2 = "cv2" not in sys.modules and importlib.util.find_spec("cv2") is None
    if lacks_cv2:
        sys.modules["cv2"] = types.ModuleType("cv2")
    try:
        robosuite = importlib.import_module("robosuite")
    finally:
        os.environ["MUJOCO_GL"] = backend
        if lacks_cv2:
            del sys.modules["cv2"]

    bindings = robosuite.utils.binding_utils
    hinge = mujoco.mjtJoint.mjJNT_HINGE
    if np.int32(int(hinge)) not in (hinge,):  # it compares joint types in this way
        kinds = {name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()}
        bindings.mujoco = _patched(mujoco, mjtJoint=types.SimpleNamespace(**kinds))
    if not hasattr(mujoco.MjData, "qM"):  # `mj_fullM` then takes the data, before the destination
        bindings.MjData.qM = property(lambda self: self._data)
        robosuite.controllers.parts.controller.mujoco = _patched(
            mujoco, mj_fullM=lambda model, out, data: mujoco.mj_fullM(model, data, out)
        )
    return robosuite


def _patched(module: Any, **members: Any) -> Any:
    """A stand-in for a module, so that no one but robosuite sees the change."""
    return types.SimpleNamespace(**vars(module) | members)
