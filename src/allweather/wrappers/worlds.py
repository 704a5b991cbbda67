"""A `FrameTransform` on one gymnasium.Env that steps many worlds, as in ManiSkill and Isaac Lab."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from allweather.wrappers.checks import FrameCheck
from allweather.wrappers.transform import FrameTransform
from allweather.wrappers.vector import BatchedFrames


class WorldsFrameWrapper(BatchedFrames, gym.Wrapper):
    """What `Corrupt` and `Adapt` return for such an environment."""

    _add_info = VectorEnv._add_info

    def __init__(self, env: gym.Env, transform: FrameTransform, check: FrameCheck) -> None:
        gym.Wrapper.__init__(self, env)
        self.num_envs = env.get_wrapper_attr("num_envs")
        self.single_observation_space = world_space(env)
        self._start(transform, check)

    @staticmethod
    def describe(env: gym.Env) -> tuple[Any, int]:
        return world_space(env), 1


def world_space(env: gym.Env) -> Any:
    """Returns the observation space of one world, or None if the environment is not batched."""
    count = _attribute(env, "num_envs")
    if not isinstance(count, int):
        return None
    space, single = env.observation_space, _attribute(env, "single_observation_space")
    if space != single and (count > 1 or single is not None):
        # A wrapper may have changed the batch's space, and not the single one.
        return _without_batch(space, count) or (space if count > 1 else None)
    return space if count > 1 else None


def _attribute(env: gym.Env, name: str) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def _without_batch(space: Any, count: int) -> Any:
    """Returns None unless every Box has the batch on its first axis."""
    if isinstance(space, spaces.Dict):
        parts = {key: _without_batch(part, count) for key, part in space.items()}
        return None if any(part is None for part in parts.values()) else spaces.Dict(parts)
    if not isinstance(space, spaces.Box):
        return spaces.Space()
    if space.shape[:1] != (count,):
        return None
    return spaces.Box(space.low[0], space.high[0], space.shape[1:], space.dtype)
