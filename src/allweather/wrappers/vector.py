"""A `FrameTransform` on a Gymnasium vector environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from allweather.core.errors import InputError
from allweather.wrappers.checks import FrameCheck
from allweather.wrappers.transform import FrameTransform, Info, Sample, put_members, stack_size


class VectorFrameWrapper(gym.vector.VectorWrapper):
    """What `Corrupt` and `Adapt` return for a Gymnasium vector environment."""

    def __init__(self, env: VectorEnv, transform: FrameTransform, check: FrameCheck) -> None:
        super().__init__(env)
        self.transform = transform
        self._check = check
        # Before Gymnasium 1.4, all vector environments of one class write to the same `metadata`.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.metadata = env.metadata | {"autoreset_mode": self._mode}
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
            for i, one in enumerate(self._members(obs))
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
            for i, one in enumerate(self._members(obs))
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
        """Returns each member's picture as `FrameTransform.as_seen` shows it."""
        pictures = self.env.render()
        if pictures is None or len(pictures) != self.num_envs:
            return pictures
        return tuple(self.transform.as_seen(i, picture) for i, picture in enumerate(pictures))

    def _members(self, obs: Any) -> list[Any]:
        return [_member(self.single_observation_space, obs, i) for i in range(self.num_envs)]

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
