"""A `FrameTransform` on a Stable-Baselines3 VecEnv. Imported only when one is wrapped."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack

from allweather.wrappers.checks import FrameCheck
from allweather.wrappers.transform import (
    FrameTransform,
    Info,
    Sample,
    put_members,
    stack_size,
    unstack,
)

_FINAL = "terminal_observation"


class VecFrameWrapper(VecEnvWrapper):
    """What `Corrupt` and `Adapt` return for a VecEnv."""

    def __init__(self, venv: VecEnv, transform: FrameTransform, check: FrameCheck) -> None:
        super().__init__(venv)
        self.transform, self.metadata = transform, venv.metadata
        self._check = check

    @staticmethod
    def describe(venv: VecEnv) -> tuple[gym.Space, int]:
        """Returns a member's observation space, and how many frames it is known to stack."""
        for layer in _layers(venv):
            if isinstance(layer, VecFrameStack):
                return venv.observation_space, layer.stacked_obs.n_stack
        stack = stack_size(venv.has_attr, lambda name: venv.get_attr(name, 0)[0])
        return venv.observation_space, stack

    def reset(self) -> Any:
        # `seed()` leaves them in the innermost VecEnv, even if it was called before wrapping.
        seeds = list(self.unwrapped._seeds)
        obs, infos = self.venv.reset(), self._inner_reset_infos()
        samples = [Sample(i, one, infos[i], True, seeds[i]) for i, one in enumerate(unstack(obs))]
        self._check(samples)
        self.transform(samples)
        self.reset_infos = [sample.info | sample.added for sample in samples]
        return put_members(self.transform.cameras, obs, samples)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[Info]]:
        obs, rewards, dones, infos = self.venv.step_wait()
        # Where an episode ends, the step's info belongs to its final observation.
        starts, infos = self._inner_reset_infos(), list(infos)
        samples = [
            Sample(i, one, starts[i] if dones[i] else infos[i], bool(dones[i]))
            for i, one in enumerate(unstack(obs))
        ]
        finals = [
            Sample(i, info[_FINAL], info)
            for i, info in enumerate(infos)
            if dones[i] and _FINAL in info
        ]
        self._check([*finals, *samples])
        self.transform([*finals, *samples])
        for sample in samples:
            target = self.reset_infos if sample.is_first else infos
            target[sample.member] = sample.info | sample.added
        for sample in finals:
            infos[sample.member] = sample.info | sample.added | {_FINAL: sample.obs}
        return put_members(self.transform.cameras, obs, samples), rewards, dones, infos

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Returns each member's picture as `FrameTransform.as_seen` shows it."""
        return [self.transform.as_seen(i, image) for i, image in enumerate(self.venv.get_images())]

    def render(self, mode: str | None = None) -> np.ndarray | None:
        return VecEnv.render(self, mode)  # which tiles `get_images`

    def __getstate__(self) -> Info:
        return {key: value for key, value in vars(self).items() if key != "class_attributes"}

    def __setstate__(self, state: Info) -> None:
        vars(self).update(state, class_attributes=dict(inspect.getmembers(type(self))))

    def _inner_reset_infos(self) -> Sequence[Info]:
        # SB3's own wrappers leave theirs empty.
        ours = (layer for layer in _layers(self.venv) if isinstance(layer, VecFrameWrapper))
        return next(ours, self.unwrapped).reset_infos


def _layers(venv: VecEnv) -> Iterator[VecEnvWrapper]:
    while isinstance(venv, VecEnvWrapper):
        yield venv
        venv = venv.venv
