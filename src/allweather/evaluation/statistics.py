"""Scores with intervals: of one evaluation and its severity sweeps, or pooled over runs.

The bootstrap is that of Agarwal et al. 2021 (Deep Reinforcement Learning at the Edge of the
Statistical Precipice): the tasks stay, and each task's runs are drawn anew. We then draw each
run's episodes anew as well, so that a single seed has an interval too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, product
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

RESAMPLES = 5000
_DRAWS_AT_ONCE = 2**20

Metric = Literal["return", "success"]


@dataclass(frozen=True)
class Estimate:
    """A value, with its 95% bootstrap interval if the episodes are enough to bound it."""

    value: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Score:
    """How a policy did in one condition.

    Attributes:
        adapter: The adapter's name, or None for the bare policy.
        scene: The scene that the suite was applied to.
        returns: The return of each episode, in order; 1 or 0 where the metric is success.
        recovery: Their mean over the bare policy's clean mean; None if the latter is not positive.
            Both first have `baseline` subtracted.
        baseline: A random policy's mean return on the same episodes, where the task needs one.
        success: The share of episodes that succeeded, if the environment tells.
    """

    suite: str
    adapter: str | None
    scene: str
    returns: tuple[float, ...]
    mean: Estimate
    recovery: Estimate | None
    metric: Metric = "return"
    baseline: float | None = None
    success: float | None = None


class RunScores(NamedTuple):
    """One run's episodes. Its score is their mean, over that of `clean` if that is given."""

    values: Sequence[float]
    clean: Sequence[float] | None = None


Tasks = Sequence[Sequence[RunScores]]


def mean(tasks: Tasks) -> Estimate | None:
    """Returns the mean of the tasks' scores, or None if a clean mean is not positive.

    A task's score is the mean over its runs, over their clean mean. Each task weighs the same,
    as does each of its runs, whatever its episodes.

    >>> mean([[RunScores([450, 900], clean=[500, 1000])]])
    Estimate(value=0.9, interval=(0.9, 0.9))
    """
    return _bootstrap(tasks, lambda drawn: np.mean([_ratio(*t.mean(1)) for t in drawn], axis=0))


def interquartile_mean(tasks: Tasks) -> Estimate | None:
    """Returns the mean of all runs' scores without their lowest and highest quarter, rounded down.

    >>> interquartile_mean([[RunScores([score]) for score in (0, 4, 6, 100)]]).value
    5.0
    """
    cut = sum(map(len, tasks)) // 4
    if not cut and all(len(runs) == 1 for runs in tasks):
        return mean(tasks)

    def middle(drawn: list[np.ndarray]) -> np.ndarray:
        scores = np.sort(np.concatenate([_ratio(*task) for task in drawn]), axis=0)
        trimmed = scores[cut : len(scores) - cut].mean(0)
        # A run with nothing to lose has no recovery, and must not be trimmed away as the best.
        trimmed[0] = trimmed[0] if scores[-1, 0] < np.inf else np.inf
        return trimmed

    return _bootstrap(tasks, middle)


def _bootstrap(tasks: Tasks, score: Callable[[list[np.ndarray]], np.ndarray]) -> Estimate | None:
    """`score` takes (2, runs, 1 + RESAMPLES) for each task, and returns (1 + RESAMPLES,)."""
    rng, drawn = np.random.default_rng(0), []
    for runs in tasks:
        means = np.stack([_resample(run, rng) for run in runs], axis=1)
        if len(tasks) * len(runs) > 1:
            # A run that is drawn twice gets two resamples of its episodes.
            shape = len(runs), RESAMPLES
            run, resample = rng.integers(len(runs), size=shape), rng.integers(RESAMPLES, size=shape)
            means = np.concatenate([means[..., :1], means[:, run, 1 + resample]], axis=2)
        drawn.append(means)
    scores = score(drawn)
    if scores[0] == np.inf:
        return None
    low, high = np.quantile(scores[1:], [0.025, 0.975], method="nearest").tolist()
    varies = all(len(runs) > 1 or len(runs[0].values) > 1 for runs in tasks)
    return Estimate(float(scores[0]), (low, high) if varies and high < np.inf else None)


def _resample(run: RunScores, rng: np.random.Generator) -> np.ndarray:
    """Returns (2, 1 + RESAMPLES): the two means as measured, then in resamples of their pairs."""
    episodes = len(run.values)
    values = np.array([run.values, run.clean or [1] * episodes], float)
    parts = [values.mean(1, keepdims=True)]
    step = max(_DRAWS_AT_ONCE // episodes, 1)
    for start in range(0, RESAMPLES, step):
        drawn = rng.integers(episodes, size=(min(step, RESAMPLES - start), episodes))
        parts.append(np.array([column[drawn].mean(1) for column in values]))
    return np.concatenate(parts, axis=1)


def _ratio(means: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Divides. With sparse rewards a resample may hold no clean reward, and then has no bound."""
    return np.divide(means, clean, out=np.full(means.shape, np.inf), where=clean > 0)


def summarise(rows: Iterable[Mapping[str, Any]], metric: Metric = "return") -> list[Score]:
    """Scores each condition of one evaluation. All have the same episodes, in the same order."""
    conditions, random = defaultdict(list), []
    for row in rows:
        if row.get("baseline"):
            random.append(row["return"])
        else:
            conditions[row["suite"], row["adapter"], row["scene"]].append(row)
    floor = np.array(random or 0.0)
    baseline = float(floor.mean()) if random else None
    has_success = any(row.get("success") is not None for row in chain(*conditions.values()))
    values = {k: tuple(float(r.get(metric) or 0) for r in rs) for k, rs in conditions.items()}
    clean = next(values[key] for key in conditions if key[:2] == ("clean", None))
    scores = []
    for key, group in conditions.items():
        estimate = mean([[RunScores(values[key])]])
        assert estimate
        recovery = mean([[RunScores(list(values[key] - floor), list(clean - floor))]])
        success = fmean(row.get("success") or 0 for row in group) if has_success else None
        scores.append(Score(*key, values[key], estimate, recovery, metric, baseline, success))
    return scores


@dataclass(frozen=True)
class SeveritySweep:
    """How the return falls as one operator grows stronger.

    Attributes:
        adapted: Whether the policy stood behind the adapter.
        severities: Those of `scores`. They rise from 0, which is clean input.
        half: The severity at which the return first falls to half of the bare policy's clean
            one, by linear interpolation. None if it never does.
    """

    operator: str
    adapted: bool
    severities: tuple[float, ...]
    scores: tuple[Score, ...]
    half: float | None


def read_severities(
    plan: Mapping[str, Mapping[str, float]], scores: Sequence[Score]
) -> list[SeveritySweep]:
    """Gathers the scores of each planned sweep, without the adapter and with it."""
    found = {(s.suite, s.adapter is not None): s for s in reversed(scores)}  # the first counts
    sweeps = []
    for (operator, steps), adapted in product(plan.items(), (False, True)):
        if ("clean", adapted) in found:
            severities = (0.0, *steps.values())
            curve = tuple(found[suite, adapted] for suite in ("clean", *steps))
            shares = [score.recovery.value for score in curve if score.recovery]
            half = half_severity(severities, shares) if shares else None
            sweeps.append(SeveritySweep(operator, adapted, severities, curve, half))
    return sweeps


def half_severity(severities: Sequence[float], shares: Sequence[float]) -> float | None:
    """Returns where the line through the shares of the clean return first reaches one half.

    >>> half_severity([0, 0.5, 1], [1, 0.75, 0.25])
    0.75
    """
    if shares[0] <= 0.5:
        return severities[0]
    for (s0, before), (s1, after) in pairwise(zip(severities, shares, strict=True)):
        if after <= 0.5:
            return s0 + (s1 - s0) * (before - 0.5) / (before - after)
    return None
