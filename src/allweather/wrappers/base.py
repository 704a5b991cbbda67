"""The base of the wrappers that change frames, for every kind of environment."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.media.frames import MIN_SIDE, Size, check_size, resize_frames
from allweather.wrappers.api import check_env, check_reset, check_step
from allweather.wrappers.atari import show_screen
from allweather.wrappers.cameras import Axes, Names, Ranges, find_cameras, for_camera, frame_space
from allweather.wrappers.checks import FrameCheck, is_padded
from allweather.wrappers.tensors import like_before, to_host
from allweather.wrappers.transform import FrameTransform, Info, Sample, stack_size
from allweather.wrappers.vector import VectorFrameWrapper
from allweather.wrappers.viewers import isolate_viewers, temporary_viewer
from allweather.wrappers.worlds import WorldsFrameWrapper, world_space

_TRIAL_STEPS = 3


class FrameWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Passes every observation through `transform`, which a subclass makes for `_cameras`.

    Given a vector environment, of Gymnasium or of Stable-Baselines3, the constructor returns a
    wrapper of that library's kind around the same transform.
    """

    transform: FrameTransform
    _is_single = False

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        if wrapper := _vector_wrapper(env):
            cls.__init__(self, env, *args, **kwargs)
            return wrapper(env, self.transform, self._check)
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
        else:
            super().__init__(check_env(env, f"The environment for {name}"))
            space = env.observation_space
            stack = stack_size(env.has_wrapper_attr, env.get_wrapper_attr)
            self._is_single = True
            self._autoresets = env.has_wrapper_attr("autoreset")
            self._ended = False
        isolate_viewers()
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
        self._unproven = [
            camera
            for camera in self._cameras
            if camera.layout.lengths[0] not in (1, stack) and not for_camera(layout, camera.entry)
        ]
        observed = [] if self._render_size else self._cameras
        self._check = FrameCheck(observed, value_range, self._unproven)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._ended = False
        isolate_viewers()  # this may be a copy in a new process
        obs, info = check_reset(self.env.reset(seed=seed, options=options), "The environment")
        return self._observe(obs, info, True, seed)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        obs, reward, terminated, truncated, info = check_step(
            self.env.step(action), "The environment"
        )
        obs, info = self._observe(obs, info, self._ended, None)
        self._ended = self._autoresets and (terminated or truncated)
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        """Returns the environment's picture as `FrameTransform.as_seen` shows it."""
        picture = (
            render_frame(self.env, self._render_size) if self._render_size else self.env.render()
        )
        return self.transform.as_seen(0, picture)

    def _observe(self, obs: Any, info: Info, is_first: bool, seed: int | None) -> tuple[Any, Info]:
        if self._render_size:
            obs = render_frame(self.env, self._render_size)
        sample = Sample(0, to_host(self._cameras, obs), info, is_first, seed)
        self._check([sample])
        self.transform([sample])
        show_screen(self.env, sample.frames[self._cameras[0].name][-1])
        return like_before(self._cameras, sample.obs, obs), info | sample.added

    def _try_stacks(self) -> None:
        """Refuses now what `_check` would on the first steps. A padded stack needs no step."""
        if not (self._unproven and self._is_single):
            return
        check = FrameCheck([], unproven=self._unproven)
        actions = copy.deepcopy(self.action_space)
        actions.seed(0)
        with _trial(self.env):
            obs, info = check_reset(self.env.reset(), "The environment")
            obs = to_host(self._cameras, obs)
            if all(is_padded(camera, obs) for camera in self._unproven):
                return
            check([Sample(0, obs, info, is_first=True)])
            for _ in range(_TRIAL_STEPS):
                obs, _, *ended, info = check_step(
                    self.env.step(actions.sample()), "The environment"
                )
                check([Sample(0, to_host(self._cameras, obs), info)])
                if any(ended):
                    return


def _vector_wrapper(env: object) -> Any:
    """Returns the class that wraps this kind of vector environment, or None if it is not one."""
    if isinstance(env, gym.vector.VectorEnv):
        return VectorFrameWrapper
    if isinstance(env, gym.Env) and world_space(env) is not None:
        return WorldsFrameWrapper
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
        with _trial(env):
            env.reset()
            size = render_frame(env, None).shape[:2]
    return check_size(size)


@contextlib.contextmanager
def _trial(env: gym.Env) -> Iterator[None]:
    """Lets the block try an environment, and leaves its generator and its viewer as they were."""
    isolate_viewers()
    base = env.unwrapped
    rng, seed = copy.deepcopy(base._np_random), base._np_random_seed
    with temporary_viewer(env):
        yield
    base._np_random, base._np_random_seed = rng, seed


def render_frame(env: gym.Env, size: Size | None) -> np.ndarray:
    """Returns `render()`, checked, and scaled to `size` if there is one."""
    frame: Any = env.render()
    if not isinstance(frame, np.ndarray) or frame.shape[2:] != (3,) or frame.dtype != np.uint8:
        got = f"{frame.shape} {frame.dtype}" if isinstance(frame, np.ndarray) else repr(frame)
        raise InputError(f"render() must return an (H, W, 3) uint8 array; got {got}.")
    return frame if size is None else resize_frames(frame[None], size)[0]
