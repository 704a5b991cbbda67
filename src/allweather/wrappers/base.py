"""The base of the wrappers that change frames, for every kind of environment."""

import copy
import inspect
import sys
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from allweather.core.errors import InputError
from allweather.media.frames import MIN_SIDE, Size, check_size, resize_frames
from allweather.wrappers.api import check_env, check_reset, check_step
from allweather.wrappers.cameras import Axes, Names, Ranges, find_cameras, frame_space
from allweather.wrappers.checks import FrameCheck
from allweather.wrappers.transform import FrameTransform, Info, Sample, put_members, stack_size
from allweather.wrappers.viewers import isolate_viewers, temporary_viewer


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
        self._check = FrameCheck([] if self._render_size else self._cameras, value_range)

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
        """Where the environment renders its own observation, returns what the agent saw of it."""
        picture = (
            render_frame(self.env, self._render_size) if self._render_size else self.env.render()
        )
        return self.transform.as_seen(0, picture)

    def _observe(self, obs: Any, info: Info, is_first: bool, seed: int | None) -> tuple[Any, Info]:
        if self._render_size:
            obs = render_frame(self.env, self._render_size)
        sample = Sample(0, obs, info, is_first, seed)
        self._check([sample])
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
        isolate_viewers()
        base = env.unwrapped
        rng = copy.deepcopy(base._np_random), base._np_random_seed
        with temporary_viewer(env):
            env.reset()
            size = render_frame(env, None).shape[:2]
        base._np_random, base._np_random_seed = rng
    return check_size(size)


def render_frame(env: gym.Env, size: Size | None) -> np.ndarray:
    """Returns `render()`, checked, and scaled to `size` if there is one."""
    frame: Any = env.render()
    if not isinstance(frame, np.ndarray) or frame.shape[2:] != (3,) or frame.dtype != np.uint8:
        got = f"{frame.shape} {frame.dtype}" if isinstance(frame, np.ndarray) else repr(frame)
        raise InputError(f"render() must return an (H, W, 3) uint8 array; got {got}.")
    return frame if size is None else resize_frames(frame[None], size)[0]


class VectorFrameWrapper(gym.vector.VectorWrapper):
    """What `Corrupt` and `Adapt` return for a Gymnasium vector environment."""

    def __init__(self, env: VectorEnv, transform: FrameTransform, check: FrameCheck) -> None:
        super().__init__(env)
        self.transform = transform
        self._check = check
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._ended = np.zeros(env.num_envs, bool)
        self._latest: dict[int, Sample] = {}

    @staticmethod
    def describe(env: VectorEnv) -> tuple[gym.Space, int]:
        """Returns a member's observation space, and how many frames it is known to stack."""
        call = getattr(env.unwrapped, "call", None)
        if call is None:
            return env.single_observation_space, 1
        stack = stack_size(lambda name: all(call("has_wrapper_attr", name)), lambda n: call(n)[0])
        return env.single_observation_space, stack

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        # Read first, because the inner environment pops it.
        chosen = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        obs, info = self.env.reset(seed=seed, options=options)
        if np.ndim(seed) == 0:
            seed = [None if seed is None else seed + i for i in range(self.num_envs)]
        self._ended[chosen] = False
        samples = [
            Sample(i, one, _member_info(info, i), True, seed[i])
            for i, one in enumerate(iterate(self.observation_space, obs))
            if chosen[i]
        ]
        self._check(samples)
        self.transform(samples)
        return self._gather(obs, info, samples)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        done = np.logical_or(terminated, truncated)
        same_step = self._mode is AutoresetMode.SAME_STEP
        first = done if same_step else self._ended
        self._ended = done & (self._mode is AutoresetMode.NEXT_STEP)
        samples = [
            Sample(i, one, _member_info(info, i), bool(first[i]))
            for i, one in enumerate(iterate(self.observation_space, obs))
        ]
        finals = [
            Sample(sample.member, sample.info["final_obs"], sample.info.get("final_info", {}))
            for sample in samples
            if same_step and sample.is_first and "final_obs" in sample.info
        ]
        self._check([*finals, *samples])
        self.transform([*finals, *samples])
        obs, info = self._gather(obs, info, samples)
        if finals:
            info["final_obs"] = np.full(self.num_envs, None, object)
            for sample in finals:
                info["final_obs"][sample.member] = sample.obs
            info["final_info"] = self._with_added(info.get("final_info", {}), finals)
        return obs, rewards, terminated, truncated, info

    def render(self) -> Any:
        """Where a member renders its own observation, returns what the agent saw of it."""
        pictures = self.env.render()
        if pictures is None or len(pictures) != self.num_envs:
            return pictures
        return tuple(self.transform.as_seen(i, picture) for i, picture in enumerate(pictures))

    def _gather(self, obs: Any, info: Info, samples: list[Sample]) -> tuple[Any, Info]:
        # A member that a partial reset leaves out shows what it showed before.
        self._latest |= {sample.member: sample for sample in samples}
        obs = put_members(self.transform.cameras, obs, list(self._latest.values()))
        return obs, self._with_added(info, samples)

    def _with_added(self, info: Info, samples: list[Sample]) -> Info:
        added = {sample.member: sample.added for sample in samples}
        keys = dict.fromkeys(key for sample in samples for key in sample.added)
        batched: Info = {}
        for i in range(self.num_envs if keys else 0):
            entries = _member_info(info, i) | added.get(i, {})
            batched = self._add_info(batched, {k: entries[k] for k in keys if k in entries}, i)
        return info | batched


def _member_info(info: Info, index: int) -> Info:
    """Undoes Gymnasium's batching of `info`, in which `_key` says which members have `key`."""
    if not isinstance(info, dict):
        raise InputError(
            f"A vector environment's info must be a dict; got {type(info).__name__}. "
            "Apply this wrapper before DictInfoToList."
        )
    entries = {}
    for key, value in info.items():
        is_flag = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_flag or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        if isinstance(value, dict):
            entries[key] = _member_info(value, index)
        elif isinstance(value, np.ndarray) and value.ndim and index < len(value):
            entries[key] = value[index]
    return entries
