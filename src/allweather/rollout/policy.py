"""The interface of every policy."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.frames import Size
from allweather.envs.simulator import Scene

Rngs = Sequence[np.random.Generator]


@dataclass(frozen=True)
class PolicySpec:
    """The environment that a policy was made for. None means that any will do.

    Attributes:
        task: The task's registered name.
        size: (H, W) of its frames.
        scene: The scene that it was trained on.
        stack: How many frames it looks at. The policy stacks them itself.
        action_repeat: Env steps to an agent step.
    """

    task: str | None = None
    size: Size | None = None
    scene: Scene | None = None
    stack: int = 1
    action_repeat: int | None = None


class Policy(abc.ABC):
    """Acts in a batch of episodes through `step`, or in one through `reset` and `act`.

    Attributes:
        spec: The environment that it was made for.
        name: What results call it.
        hash: Identifies its weights, where it has a file.
        training_seed: The seed that it was trained with, where that is known.
        batched: False if it can follow only one episode at a time.
    """

    spec = PolicySpec()
    name = "policy"
    hash: str | None = None
    training_seed: int | None = None
    batched = True

    _state: Any = None
    _rng: np.random.Generator | None = None

    @abc.abstractmethod
    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        """Maps a batch of observations to (B, A) actions and the state for the next call.

        Args:
            obs: One observation for each episode: (B, H, W, 3) uint8 for a pixel policy.
            state: What the last call returned, or None at the start of the episodes.
            rng: A random stream for each episode.
        """

    def reset(self, seed: int | None = None) -> None:
        """Starts an episode for `act`."""
        self._state, self._rng = None, np.random.default_rng(seed)

    def act(self, obs: np.ndarray) -> np.ndarray:
        """Maps one observation to one action."""
        self._rng = self._rng or np.random.default_rng()
        actions, self._state = self.step(np.asarray(obs)[None], self._state, [self._rng])
        return actions[0]


class RandomPolicy(Policy):
    """Draws each action uniformly."""

    name = hash = "random"

    def __init__(self, space: gym.Space) -> None:
        assert isinstance(space, gym.spaces.Box)
        self._space = space

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        actions = [stream.uniform(self._space.low, self._space.high) for stream in rng]
        return np.array(actions, np.float32), None


class NoisyPolicy(Policy):
    """Adds Gaussian noise to a policy's actions. Episode i of a batch has `strengths[i]`.

    The noise drifts: `correlation` is its correlation from one step to the next.
    """

    def __init__(self, policy: Policy, strengths: Sequence[float], correlation: float) -> None:
        self._policy, self._correlation = policy, correlation
        self._strengths = np.array(strengths)

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        inner, noise = state or (None, 0.0)
        actions, inner = self._policy.step(obs, inner, rng)
        fresh = np.array([stream.standard_normal(actions.shape[1:]) for stream in rng])
        noise = self._correlation * noise + np.sqrt(1 - self._correlation**2) * fresh
        return (actions + (self._strengths * noise.T).T).clip(-1, 1).astype(np.float32), (
            inner,
            noise,
        )
