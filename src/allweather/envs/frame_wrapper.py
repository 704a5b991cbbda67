"""The base of the wrappers that change an environment's frames."""

import abc
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.core.frames import check_size


class FrameWrapper(gym.Wrapper, abc.ABC):
    """Passes every observation through `transform`, and leaves the spaces as they are."""

    def __init__(self, env: gym.Env) -> None:
        _check_env(env, type(self).__name__)
        super().__init__(env)
        self._last: tuple[np.ndarray, np.ndarray] | None = None

    @abc.abstractmethod
    def transform(self, frame: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """Returns the new frame, and what to add to `info`."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        frame, added = self._observe(frame)
        return frame, info | added

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        frame, reward, terminated, truncated, info = self.env.step(action)
        frame, added = self._observe(frame)
        return frame, reward, terminated, truncated, info | added

    def render(self) -> Any:
        """Where the environment renders its own observation, returns what the agent saw of it."""
        picture: Any = self.env.render()
        if self._last and np.array_equal(picture, self._last[0]):
            return self._last[1].copy()
        return picture

    def _observe(self, frame: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        seen, added = self.transform(frame)
        self._last = frame, seen.copy()
        return seen, added


def _check_env(env: object, wrapper: str) -> None:
    if not isinstance(env, gym.Env):
        raise InputError(
            f"{wrapper} wraps one gymnasium.Env; got {type(env).__name__}. "
            "For a vector environment, wrap each of its members."
        )
    space = env.observation_space
    shape = space.shape or ()
    if isinstance(space, gym.spaces.Box) and len(shape) == 3 and shape[-1] == 3:
        if space.dtype == np.uint8:
            check_size(shape[:2])
            return
        fix = f"Apply {wrapper} before the frames are scaled to floats."
    elif isinstance(space, gym.spaces.Dict):
        fix = "Pick the camera first, with gymnasium.wrappers.TransformObservation."
    elif len(shape) < 2:
        fix = "Observe its rendering, with gymnasium.wrappers.AddRenderObservation."
    else:
        fix = f"Apply {wrapper} before any wrapper that stacks, greys or transposes the frames."
    raise InputError(f"{wrapper} needs (H, W, 3) uint8 observations; got {space}. {fix}")
