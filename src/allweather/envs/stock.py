"""robosuite and RoboDesk as they ship, which ours are timed and tested against."""

import importlib.util
import sys
import types
from typing import Any

from allweather.envs import requirements
from allweather.envs.mujoco import gl
from allweather.envs.robosuite.simulator import SIDE, stock_env


def robosuite_with_camera(task: str) -> Any:
    """Returns robosuite's Door or Lift, which draws `agentview_image` at every env step."""
    camera: dict[str, Any] = {"camera_heights": SIDE, "camera_widths": SIDE, "use_camera_obs": True}
    return stock_env(task, has_offscreen_renderer=True, **camera)


def robodesk() -> Any:
    """Returns the package's environment, which has no TV. Call `render(resize=False)`."""
    requirements.require("robodesk")
    gl.backend()
    from allweather.envs.robodesk.scene import package_folder

    spec = importlib.util.spec_from_file_location("_robodesk", package_folder() / "robodesk.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    old_gym = sys.modules.get("gym")
    sys.modules["gym"] = types.SimpleNamespace(Env=object)  # type: ignore[assignment]
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.modules["gym"]
        if old_gym:
            sys.modules["gym"] = old_gym
    env = module.RoboDesk("push_green", episode_length=0)
    env._get_obs = dict  # its resizing needs an old Pillow
    return env
