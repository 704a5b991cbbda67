"""How fast an environment renders, which every run records."""

from typing import Any

import gymnasium as gym

from allweather.core.timing import seconds_per_call
from allweather.envs.mujoco.gl import describe_gl


def describe_rendering(env: gym.Env) -> dict[str, Any]:
    """Names the GL renderer and measures its frames a second on `env`, which it resets."""
    env.reset(seed=0)
    uses_gl = getattr(env.get_wrapper_attr("simulator"), "uses_gl", True)
    renderer = describe_gl() if uses_gl else "none"
    return {"gl": renderer, "gl_fps": round(1 / seconds_per_call(env.unwrapped.render, 0.1))}
