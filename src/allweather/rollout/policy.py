"""The interface of every policy, and the policies that have no weights."""

import abc
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
import torch

from allweather.envs.simulator import Scene, Script
from allweather.envs.task import sample_action
from allweather.media.frames import Size
from allweather.wrappers.transform import Info, stack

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
        note: What must be said beside its scores, such as "oracle labels".
        hash: Identifies its weights, where it has a file.
        code: Hashes the source that it runs, unless that is allweather's.
        training_seed: The seed that it was trained with, where that is known.
        batched: False if it can follow only one episode at a time.
        reentrant: Whether batches may take turns on it, since `state` holds all of theirs.
    """

    spec = PolicySpec()
    name = "policy"
    note: str | None = None
    hash: str | None = None
    code: str | None = None
    training_seed: int | None = None
    batched = True
    reentrant = True

    _state: Any = None
    _rng: np.random.Generator | None = None

    @abc.abstractmethod
    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        """Maps a batch of observations to (B, A) actions and the state for the next call.

        Args:
            obs: One observation for each episode: (B, H, W, 3) uint8 for a pixel policy. A dict
                or a tuple has the batch axis on each of its arrays.
            state: What the last call returned, or None at the start of the episodes.
            rng: A random stream for each episode.
        """

    def read(self, obs: Any, infos: Sequence[Info]) -> Any:
        """Makes what `step` is given from a batch of observations and their infos."""
        return obs

    def instructed(self, obs: Any, info: Info) -> Any:
        """Makes what `act` is given from one observation, and an info with an instruction."""
        return obs

    def state_hash(self) -> str | None:
        """Identifies a policy that has no file, once `check_episodes` has tried it."""
        return self.hash

    def check_spaces(self, observations: gym.Space, actions: gym.Space) -> None:  # noqa: B027
        """Raises an InputError if the policy knows that it does not suit these spaces."""

    def check_episodes(self, observe: Callable[[], Sequence[Any]], unseeded: bool) -> list[str]:
        """Makes sure that no episode bears on the next, and returns warnings.

        Args:
            observe: Returns a few observations to try it on.
            unseeded: Whether the user accepts actions that a seed does not fix.
        """
        return []

    def finish(self, trial: bool = False) -> None:  # noqa: B027
        """Ends a batch of episodes, or the trials before a run."""

    def reset(self, seed: int | None = None) -> None:
        """Starts an episode for `act`."""
        self._state, self._rng = None, np.random.default_rng(seed)

    def act(self, obs: Any) -> np.ndarray:
        """Maps one observation to one action."""
        self._rng = self._rng or np.random.default_rng()
        actions, self._state = self.step(stack([obs]), self._state, [self._rng])
        return actions[0]


class RandomPolicy(Policy):
    """Draws each allowed action uniformly, or as the space samples it where it has no bounds."""

    name = hash = "random"

    def __init__(self, space: gym.Space) -> None:
        self._space = copy.deepcopy(space)
        self._masks: list[Any] = []

    def read(self, obs: Any, infos: Sequence[Info]) -> Any:
        self._masks = [info.get("action_masks") for info in infos]
        return obs

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        masks = self._masks or [None] * len(rng)
        return np.array(list(map(self._draw, rng, masks))), None

    def _draw(self, stream: np.random.Generator, masks: Any) -> Any:
        space = self._space
        if is_continuous(space) and space.is_bounded():
            return np.asarray(stream.uniform(space.low, space.high), np.float32)
        space.seed(int(stream.integers(2**32)))
        return sample_action(space, masks)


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

    def read(self, obs: Any, infos: Sequence[Info]) -> Any:
        if self._random:
            self._random.read(obs, infos)
        return self._policy.read(obs, infos)

    def finish(self, trial: bool = False) -> None:
        self._policy.finish(trial)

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


class ScriptPolicy(Policy):
    """Follows a task's script. Its observations are true states."""

    name = "script"

    def __init__(self, script: Script) -> None:
        self._script = script

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        return self._script.mode(torch.as_tensor(obs)).numpy(), None


def is_continuous(space: gym.Space) -> TypeGuard[gym.spaces.Box]:
    """Whether a space is a Box of floats."""
    return isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)
