"""Episodes under action noise of many strengths, which show a task's good and bad poses alike."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.seeds import episode_seed
from allweather.rollout.policy import Policy, RandomPolicy, Rngs, is_continuous
from allweather.rollout.runner import Episode, run_episodes

# From the policy's poses to the fallen ones that an adapter meets after a mistake.
NOISE_STRENGTHS = (0.0, 1.0, 0.2, 0.6, 0.1, 2.0, 0.4, 0.8)
NOISE_CORRELATION = 0.7


class NoisyPolicy(Policy):
    """Adds Gaussian noise to a policy's actions. Episode i of a batch has `strengths[i]`.

    The noise drifts: `correlation` is its correlation from one step to the next. Its unit is half
    the range of `space`. A discrete action is instead replaced by a random one, with a chance of
    half the strength.
    """

    def __init__(
        self, policy: Policy, strengths: Sequence[float], correlation: float, space: gym.Space
    ) -> None:
        self._policy = policy
        self._correlation = correlation
        self._strengths = np.array(strengths)
        self._random = None if is_continuous(space) else RandomPolicy(space)
        bounds: Any = (space.low, space.high) if is_continuous(space) else (-1, 1)
        self._low, self._high = bounds
        self._unit = np.nan_to_num(np.subtract(self._high, self._low) / 2, posinf=1)

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        inner, noise = state or (None, 0.0)
        actions, inner = self._policy.step(obs, inner, rng)
        if self._random:
            others = self._random.step(obs, None, rng)[0]
            swapped = np.array([stream.random() for stream in rng]) < self._strengths / 2
            return np.where(swapped, others.T, actions.reshape(others.shape).T).T, (inner, noise)
        fresh = np.array([stream.standard_normal(actions.shape[1:]) for stream in rng])
        noise = self._correlation * noise + np.sqrt(1 - self._correlation**2) * fresh
        noisy = actions + self._unit * (self._strengths * noise.T).T
        return noisy.clip(self._low, self._high).astype(np.float32), (inner, noise)


def noisy_episodes(
    envs: Sequence[gym.Env], policy: Policy, seed: int, purpose: str, **options: Any
) -> Iterator[Episode]:
    """Yields episodes without end, with each strength in turn. `options` are `run_episodes`'s."""
    for first in itertools.count(step=len(envs)):
        numbers = range(first, first + len(envs))
        strengths = [NOISE_STRENGTHS[number % len(NOISE_STRENGTHS)] for number in numbers]
        seeds = [episode_seed(seed, purpose, number) for number in numbers]
        noisy = NoisyPolicy(policy, strengths, NOISE_CORRELATION, envs[0].action_space)
        yield from run_episodes(envs, seeds, noisy, **options)
