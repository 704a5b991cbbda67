"""The base of the wrappers that change frames, for every kind of environment."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.media.frames import MIN_SIDE, Size, check_size, resize_frames
from allweather.wrappers.cameras import Axes, Names, Ranges, find_cameras, frame_space
from allweather.wrappers.stacks import stack_size
from allweather.wrappers.transform import FrameTransform, Info, Sample
from allweather.wrappers.vector import VectorFrameWrapper


class FrameWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Passes every observation through `transform`, which a subclass makes for `_cameras`.

    Given a vector environment, of Gymnasium or of Stable-Baselines3, the constructor returns a
    wrapper of that library's kind around the same transform.
    """

    transform: FrameTransform

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        if wrapper := _vector_wrapper(env):
            cls.__init__(self, env, *args, **kwargs)
            return wrapper(env, self.transform)
        # Gymnasium's spec rebuilds a wrapper from its arguments by name.
        _, _, *names = inspect.signature(cls.__init__).parameters
        kwargs |= dict(zip(names, args, strict=False))
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **kwargs)
        return self

    def __init__(
        self,
        env: Any,
        cameras: Names,
        layout: Axes,
        value_range: Ranges,
        size: int | Sequence[int] | None,
    ) -> None:
        name = type(self).__name__
        if vector := _vector_wrapper(env):
            space, stack = vector.describe(env)
        elif isinstance(env, gym.Env):
            super().__init__(env)
            space = env.observation_space
            stack = stack_size(env.has_wrapper_attr, env.get_wrapper_attr)
            self._autoresets = env.has_wrapper_attr("autoreset")
            self._ended = False
        else:
            raise InputError(
                f"{name} wraps a gymnasium.Env, a Gymnasium vector environment or a "
                f"Stable-Baselines3 VecEnv; got {env!r}. Build one first, as with gymnasium.make."
            )
        self._cameras = find_cameras(space, cameras, layout, value_range, stack)
        if self._cameras and size is not None:
            raise InputError(
                "`size` is for an environment that is observed through render(), and this one has "
                "images in its observations. Leave it out, and resize those before this wrapper."
            )
        if vector and not self._cameras:
            raise InputError(
                f"{_no_image(space)} A vector environment cannot render the final frame of an "
                f'episode, so wrap each member in {name}, as in gymnasium.make_vec(id, n, "sync", '
                f'wrappers=[aw.{name}], render_mode="rgb_array").'
            )
        self._render_size = None if self._cameras else rendered_size(env, size)
        if self._render_size:
            self.observation_space = frame_space(self._render_size)
            self._cameras = find_cameras(self.observation_space)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._ended = False
        return self._observe(*self.env.reset(seed=seed, options=options), True, seed)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, info = self._observe(obs, info, self._ended, None)
        self._ended = self._autoresets and (terminated or truncated)
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        """Where the environment renders its own observation, returns what the agent saw of it."""
        picture = (
            render_frame(self.env, self._render_size) if self._render_size else self.env.render()
        )
        return self.transform.as_seen(0, picture)

    def _observe(self, obs: Any, info: Info, is_first: bool, seed: int | None) -> tuple[Any, Info]:
        if self._render_size:
            obs = render_frame(self.env, self._render_size)
        sample = Sample(0, obs, info, is_first, seed)
        self.transform([sample])
        return sample.obs, info | sample.added


def _vector_wrapper(env: object) -> Any:
    """Returns the class that wraps this kind of vector environment, or None if it is not one."""
    if isinstance(env, gym.vector.VectorEnv):
        return VectorFrameWrapper
    # Whoever holds a VecEnv has imported its module.
    sb3 = sys.modules.get("stable_baselines3.common.vec_env")
    if sb3 and isinstance(env, sb3.VecEnv):
        from allweather.wrappers.sb3 import VecFrameWrapper

        return VecFrameWrapper
    return None


def _no_image(space: gym.Space) -> str:
    return f"The observation space {space} holds no image with sides of at least {MIN_SIDE}."


def rendered_size(env: gym.Env, size: int | Sequence[int] | None) -> Size:
    """(H, W) of the observation that `render()` gives an environment with no image."""
    if env.render_mode != "rgb_array":
        raise InputError(
            f"{_no_image(env.observation_space)} To observe what it renders, make the "
            f'environment with render_mode="rgb_array"; it has {env.render_mode!r}.'
        )
    if size is None:
        env.reset()
        size = render_frame(env, None).shape[:2]
    return check_size(size)


def render_frame(env: gym.Env, size: Size | None) -> np.ndarray:
    """Returns `render()`, checked, and scaled to `size` if there is one."""
    frame: Any = env.render()
    if not isinstance(frame, np.ndarray) or frame.shape[2:] != (3,) or frame.dtype != np.uint8:
        got = f"{frame.shape} {frame.dtype}" if isinstance(frame, np.ndarray) else repr(frame)
        raise InputError(f"render() must return an (H, W, 3) uint8 array; got {got}.")
    return frame if size is None else resize_frames(frame[None], size)[0]
