"""A `FrameTransform` on a batch of environments, and on a Gymnasium vector environment."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from allweather.core.errors import InputError
from allweather.wrappers.checks import FrameCheck
from allweather.wrappers.tensors import as_numpy, like_before, to_host
from allweather.wrappers.transform import FrameTransform, Info, Sample, put_members, stack_size

_BATCHED_FINALS = "final_observation"


class BatchedFrames:
    """`reset` and `step` of a wrapper around a batch. Each member has its own streams."""

    env: Any
    num_envs: int
    single_observation_space: gym.Space
    _add_info: Callable[..., Info]

    def _start(self, transform: FrameTransform, check: FrameCheck) -> None:
        self.transform = transform
        self._check = check
        self._mode = _autoreset_mode(self.env)
        self.metadata = self.env.metadata | {"autoreset_mode": self._mode}
        self._ended = np.zeros(self.num_envs, bool)
        self._latest: dict[int, Sample] = {}

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        # Read first, because the inner environment pops it.
        chosen = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        if options and "env_idx" in options:  # ManiSkill's
            chosen = np.isin(np.arange(self.num_envs), _on_host(options["env_idx"]))
        chosen = _on_host(chosen)
        given, info = self.env.reset(seed=seed, options=options)
        obs = to_host(self.transform.cameras, given)
        if np.ndim(seed) == 0:
            seed = [None if seed is None else seed + i for i in range(self.num_envs)]
        self._ended[chosen] = False
        samples = [
            Sample(i, one, _member_info(info, i), True, seed[i])
            for i, one in enumerate(self._members(obs))
            if chosen[i]
        ]
        self._check(samples)
        self.transform(samples)
        return self._gather(obs, given, info, samples)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        given, rewards, terminated, truncated, info = self.env.step(actions)
        cameras = self.transform.cameras
        obs = to_host(cameras, given)
        done = np.logical_or(_on_host(terminated), _on_host(truncated)).reshape(-1)
        same_step = self._mode is AutoresetMode.SAME_STEP
        first = done if same_step else self._ended
        self._ended = done & (self._mode is AutoresetMode.NEXT_STEP)
        samples = [
            Sample(i, one, _member_info(info, i), bool(first[i]))
            for i, one in enumerate(self._members(obs))
        ]
        ended = [sample for sample in samples if same_step and sample.is_first]
        finals = self._finals(info, ended)
        self._check([*finals, *samples])
        self.transform([*finals, *samples])
        obs, info = self._gather(obs, given, info, samples)
        if finals:
            info |= self._with_finals(info, finals)
        return obs, rewards, terminated, truncated, info

    def _finals(self, info: Info, ended: list[Sample]) -> list[Sample]:
        """The last observations of episodes that were reset at once. ManiSkill batches them."""
        if ended and _BATCHED_FINALS in info:
            lasts = self._members(to_host(self.transform.cameras, info[_BATCHED_FINALS]))
            return [Sample(one.member, lasts[one.member], {}) for one in ended]
        return [
            Sample(one.member, one.info["final_obs"], one.info.get("final_info", {}))
            for one in ended
            if "final_obs" in one.info
        ]

    def _with_finals(self, info: Info, finals: list[Sample]) -> Info:
        cameras, final_info = self.transform.cameras, info.get("final_info", {})
        if (given := info.get(_BATCHED_FINALS)) is not None:
            lasts = put_members(cameras, to_host(cameras, given), finals)
            return {_BATCHED_FINALS: like_before(cameras, lasts, given)}
        lasts = np.full(self.num_envs, None, object)
        for sample in finals:
            lasts[sample.member] = sample.obs
        return {"final_obs": lasts, "final_info": self._with_added(final_info, finals)}

    def _members(self, obs: Any) -> list[Any]:
        return [_member(self.single_observation_space, obs, i) for i in range(self.num_envs)]

    def _gather(self, obs: Any, given: Any, info: Info, samples: list[Sample]) -> tuple[Any, Info]:
        # A member that a partial reset leaves out shows what it showed before.
        self._latest |= {sample.member: sample for sample in samples}
        obs = put_members(self.transform.cameras, obs, list(self._latest.values()))
        return like_before(self.transform.cameras, obs, given), self._with_added(info, samples)

    def _with_added(self, info: Info, samples: list[Sample]) -> Info:
        added = {sample.member: sample.added for sample in samples}
        keys = dict.fromkeys(key for sample in samples for key in sample.added)
        batched: Info = {}
        for i in range(self.num_envs if keys else 0):
            entries = _member_info(info, i) | added.get(i, {})
            batched = self._add_info(batched, {k: entries[k] for k in keys if k in entries}, i)
        return info | batched


class VectorFrameWrapper(BatchedFrames, gym.vector.VectorWrapper):
    """What `Corrupt` and `Adapt` return for a Gymnasium vector environment."""

    def __init__(self, env: VectorEnv, transform: FrameTransform, check: FrameCheck) -> None:
        gym.vector.VectorWrapper.__init__(self, env)
        self._start(transform, check)

    @staticmethod
    def describe(env: VectorEnv) -> tuple[gym.Space, int]:
        """Returns a member's observation space, and how many frames it is known to stack."""
        call = getattr(env.unwrapped, "call", None)
        if call is None:
            return env.single_observation_space, 1
        stack = stack_size(lambda name: all(call("has_wrapper_attr", name)), lambda n: call(n)[0])
        return env.single_observation_space, stack

    def render(self) -> Any:
        """Returns each member's picture as `FrameTransform.as_seen` shows it."""
        pictures = self.env.render()
        if not isinstance(pictures, tuple | list | np.ndarray) or len(pictures) != self.num_envs:
            return pictures
        return tuple(self.transform.as_seen(i, picture) for i, picture in enumerate(pictures))

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of each member, or reads an attribute. "render" is as `render`."""
        return (
            self.render() if name == "render" else self._owner("call").call(name, *args, **kwargs)
        )

    def get_attr(self, name: str) -> Any:
        """Reads an attribute of each member."""
        return self._owner("get_attr").get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each member."""
        self._owner("set_attr").set_attr(name, values)

    @property
    def envs(self) -> list[gym.Env]:
        """The members of a SyncVectorEnv."""
        return self._owner("envs").envs

    def _owner(self, name: str) -> Any:
        """Gymnasium's own vector wrappers pass none of these on."""
        return self.env if hasattr(self.env, name) else self.env.unwrapped


def _autoreset_mode(env: Any) -> AutoresetMode:
    # Before Gymnasium 1.4, all vector environments of one class write to the same `metadata`.
    if mode := getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode")):
        return AutoresetMode(mode)
    # ManiSkill resets only in its vector wrapper, and Isaac Lab always.
    packages = {kind.__module__.partition(".")[0] for kind in type(env.unwrapped).__mro__}
    if isinstance(env, VectorEnv) and not hasattr(env, "auto_reset"):
        return AutoresetMode.NEXT_STEP
    resets = getattr(env, "auto_reset", "mani_skill" not in packages)
    return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED


def _on_host(values: Any) -> np.ndarray:
    return as_numpy(values) if isinstance(values, torch.Tensor) else np.asarray(values)


def _member(space: gym.Space, batch: Any, index: int) -> Any:
    """Picks one observation from a batch. Gymnasium's `iterate` fails on an empty Dict or Tuple."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _member(part, batch[key], index) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_member(part, batch[i], index) for i, part in enumerate(space))
    return batch[index]


def _member_info(info: Info, index: int) -> Info:
    """Undoes Gymnasium's batching of `info`, in which `_key` says which members have `key`."""
    if not isinstance(info, dict):
        raise InputError(
            f"A vector environment's info must be a dict; got {type(info).__name__}. "
            "Apply this wrapper before DictInfoToList."
        )
    entries: Info = {}
    for key, value in info.items():
        is_flag = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_flag or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        if isinstance(value, dict):
            entries[key] = _member_info(value, index)
        elif isinstance(value, np.ndarray) and value.ndim and index < len(value):
            entries[key] = value[index]
        elif key == "mask" and isinstance(value, torch.Tensor):
            entries[key] = as_numpy(value[index])
    return entries
