"""How far a fault moves a policy's actions on recorded episodes, with no simulator."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from allweather.adapter.runtime import Adapter, output_for
from allweather.core.errors import InputError
from allweather.core.imports import wrap_user_errors
from allweather.core.progress import Progress, progress
from allweather.core.seeds import derive_rng, derive_seed
from allweather.corruptions.stream import Stream
from allweather.corruptions.suites import Suite
from allweather.data.datasets.base import Dataset, with_frame
from allweather.evaluation import intervals
from allweather.rollout.instructions import unpacked
from allweather.rollout.policy import Policy
from allweather.wrappers.transform import stack

# A part of the action that hardly varies counts as varying by this share of the mean.
LEAST_SPREAD = 0.05
TRIAL_STEPS = 8


class Spread:
    """The unit of a shift, from (N, A) clean actions: each part's standard deviation.

    Whole numbers that `are_labels` only agree or differ, and their unit is how often two differ.

    >>> clean = np.array([[0.0], [4.0]])
    >>> Spread(clean, are_labels=False).shift(clean + [[1], [-2]], clean)
    0.75
    """

    def __init__(self, clean: np.ndarray, are_labels: bool) -> None:
        self._are_labels = are_labels
        spreads = clean.std(0) * (np.ptp(clean, axis=0) > 0)
        if are_labels:
            counts = [np.unique(part, return_counts=True)[1] for part in clean.T]
            spreads = np.array([1 - np.square(one / len(clean)).sum() for one in counts])
        self.units = np.maximum(spreads, LEAST_SPREAD * spreads.mean())

    def shift(self, actions: np.ndarray, clean: np.ndarray) -> float:
        """The mean absolute change, over the steps and the parts."""
        change = actions != clean if self._are_labels else np.abs(actions - clean)
        return float((change / self.units).mean())


@dataclasses.dataclass(frozen=True)
class ShiftProtocol:
    """Each episode is replayed whole in every condition, with one seed for the policy.

    Attributes:
        dataset: What the adapter is given.
        bare: What the policy is given without it: the same, or the foreground scene.
        max_steps: How much of an episode to replay, if not all.
    """

    dataset: Dataset
    bare: Dataset
    policy: Policy
    adapter: Adapter | None
    episodes: Sequence[int]
    seed: int
    max_steps: int | None = None
    fixed_pixels: bool = False

    def settings(self) -> dict[str, Any]:
        return {
            "policy": self.policy.name,
            "policy_hash": self.policy.hash,
            "episodes": list(self.episodes),
            "steps": sum(map(self._length, self.episodes)),
        }

    def run(self, conditions: Sequence[Suite]) -> list[dict[str, dict[str, Any]]]:
        """Returns the scores `without` and `with` the adapter in each condition.

        Clean frames are played once more than the rest, which shows a policy that no seed fixes.
        """
        steps = itertools.islice(self.bare.steps(self.episodes[0]), TRIAL_STEPS)
        first = [self.policy.instructed(*unpacked(step)) for step in steps]
        self.policy.check_episodes(lambda: first, unseeded=True)
        sides: dict[str, Adapter | None] = {"without": None}
        if self.adapter:
            sides["with"] = self.adapter.with_output(output_for(self.policy.spec.scene))
        runs = [(suite, side) for suite in conditions for side in sides]
        actions: list[list[np.ndarray]] = [[] for _ in runs]
        total = (1 + len(runs)) * self.settings()["steps"]
        with progress("Replaying the episodes", total) as bar:
            clean = [self._replay(episode, None, None, bar) for episode in self.episodes]
            if not np.ptp(np.concatenate(clean), axis=0).any():
                raise InputError(
                    f"The policy {self.policy.name} takes one and the same action on every clean "
                    "step, so a shift has no unit. Check that it suits these recordings."
                )
            for (suite, side), played in zip(runs, actions, strict=True):
                played += [self._replay(n, suite, sides[side], bar) for n in self.episodes]
        are_labels = not any(np.mod(one, 1).any() for one in itertools.chain(clean, *actions))
        spread = Spread(np.concatenate(clean), are_labels)
        scores = (describe([*map(spread.shift, played, clean)]) for played in actions)
        return [{side: next(scores) for side in sides} for _ in conditions]

    def _length(self, episode: int) -> int:
        return min(self.dataset.lengths[episode], self.max_steps or 2**62)

    def _replay(
        self, episode: int, suite: Suite | None, adapter: Adapter | None, bar: Progress
    ) -> np.ndarray:
        """Returns the (T, A) actions."""
        dataset, policy = self.dataset if adapter else self.bare, self.policy
        stages: list[Any] = []
        for camera in dataset.cameras:
            if suite:
                seed = derive_seed(self.seed, "replay", suite.name, episode, camera.name)
                stages.append((camera, Stream(suite, seed, fixed_pixels=self.fixed_pixels)))
            if adapter:
                stages.append((camera, adapter.stream()))
        actions, state, rngs = [], None, [derive_rng(self.seed, "policy", episode)]
        try:
            for step in itertools.islice(dataset.steps(episode), self.max_steps):
                obs, info = unpacked(step)
                for camera, stage in stages:
                    obs = with_frame(camera, stage(camera.read(obs)[0]), obs)
                with wrap_user_errors(f"On a step of {dataset.path}, the policy {policy.name}"):
                    action, state = policy.step(policy.read(stack([obs]), [info]), state, rngs)
                if not np.isfinite(action).all():
                    raise InputError(
                        f"The policy {policy.name} returned NaN or infinity in episode {episode}, "
                        f"under {suite.name if suite else 'clean'}. Mend it, or drop that suite."
                    )
                actions.append(np.ravel(action))
                bar.advance()
        finally:
            policy.finish()
        return np.array(actions, np.float64)


def describe(shifts: Sequence[float]) -> dict[str, Any]:
    """The fields of a row, from each episode's shift."""
    estimate = intervals.mean(intervals.Sample.of_returns(shifts))
    return {
        "action_shift": estimate.value,
        "action_shift_interval": estimate.interval and list(estimate.interval),
        "action_shift_by_episode": list(shifts),
    }
