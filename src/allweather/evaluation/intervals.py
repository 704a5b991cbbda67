"""95% intervals for the mean, the share and the gain of paired episodes.

A few episodes that look alike cannot rule out a rare one that does not. So each end is Gaffke's
bound: the episodes get uniform Dirichlet weights, and so does one unseen episode at an extreme. On
all-or-nothing scores that is the Clopper-Pearson interval. docs/statistics.md has the coverage.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

TAIL = 0.025
DRAWS = 4000
_MAX_GROUPS = 512

Range = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A value, with its 95% interval if the episodes are enough to bound it."""

    value: float
    interval: Range | None

    @classmethod
    def between(cls, value: float, low: float, high: float) -> "Estimate":
        """An infinite end leaves no interval."""
        ends = float(min(low, value)), float(max(high, value))
        return cls(float(value), ends if math.isfinite(high - low) else None)


@dataclass(frozen=True)
class Sample:
    """The scores of some episodes, (N,), and the worst and the best that an unseen one may have."""

    values: np.ndarray
    limits: Range

    @classmethod
    def of_successes(cls, values: ArrayLike) -> "Sample":
        return cls(np.asarray(values, float), (0.0, 1.0))

    @classmethod
    def of_returns(
        cls, values: ArrayLike, clean: ArrayLike = (), random: ArrayLike = ()
    ) -> "Sample":
        """Returns have no known limits, so they are taken from what the task has shown.

        An unseen episode may be like any of the `clean` ones, like a poor one of the `random`
        policy (or else earn 0), or lie further out than the seen ones.

        >>> Sample.of_returns([300, 300], clean=[900, 1000]).limits
        (0.0, 1000.0)
        """
        values, random = np.asarray(values, float), np.asarray(random, float)
        played = np.concatenate([values, np.asarray(clean, float)])
        seen = np.unique(np.concatenate([played, random]))
        floor = np.quantile(random, 0.25, method="lower") if random.size else 0.0
        if len(seen) <= 2 and (random.size or seen[0] < 0):  # all or nothing, and nothing is not 0
            floor = seen[0]
        worst = min(floor, -_furthest(-values, -played))
        best = max(floor, _furthest(values, played))
        if seen[0] >= 0:
            worst = max(worst, 0)
        if seen[-1] <= 0:
            best = min(best, 0)
        return cls(values, (float(worst), float(best)))

    @property
    def mean(self) -> float:
        return float(self.values.mean())


def mean(sample: Sample) -> Estimate:
    """Returns the mean score.

    >>> [round(end, 2) for end in mean(Sample.of_successes([1] * 10)).interval]
    [0.69, 1.0]
    """
    return Estimate.between(sample.mean, *mean_ends(sample))


def share(sample: Sample, clean: Sample, floor: ArrayLike = 0.0) -> Estimate | None:
    """Returns the ratio of two means, both counted from `floor`. None unless clean is above it."""
    zero = np.mean(np.asarray(floor))
    if clean.mean <= zero:
        return None
    value = (sample.mean - zero) / (clean.mean - zero)
    return Estimate.between(value, *share_ends(sample, clean, floor))


def gain(sample: Sample, other: Sample) -> Estimate:
    """Returns by how much the first mean is above the second."""
    unseen = [a - b for a, b in _unseen_pairs(sample, other)]
    return mean(Sample(sample.values - other.values, (min(unseen), max(unseen))))


def mean_ends(sample: Sample) -> Range:
    """Returns the ends of a mean's interval, which may be infinite."""
    worst, best = sample.limits
    if worst == best:  # nothing tells how large a score can be
        return -math.inf, math.inf
    low, high = _ends(sample.values, np.ones(len(sample.values)), [(worst, 1), (best, 1)])
    return (max(low, worst), min(high, best)) if math.isfinite(low) else (low, high)


def share_ends(sample: Sample, clean: Sample, floor: ArrayLike = 0.0) -> Range:
    """Returns the ends of a share's interval, which are infinite if clean may be at the floor."""
    floor = np.asarray(floor, float)
    unseen = np.array(_unseen_pairs(sample, clean)) - floor.mean()
    return _ends(sample.values - floor, clean.values - floor, unseen.tolist())


def _furthest(values: np.ndarray, played: np.ndarray) -> float:
    """Guesses how high an unseen value may be, given all that were `played`, these among them."""
    top = values.max()
    spread = np.sqrt(np.mean(np.maximum(values - values.mean(), 0) ** 2))
    # A tail that is long beside the usual size goes on further, and a top that repeats is a cap.
    stretch = np.clip(top / np.abs(played).mean(), 1, 5) if top > 0 else 1
    reach = (1 + 35 / len(values)) * stretch / np.sum(played == top)  # set by simulation
    return float(max(played.max(), top + reach * spread))


def _unseen_pairs(first: Sample, second: Sample) -> list[Range]:
    """Pairs each limit of one side with the seen score of the other that is furthest from it."""
    low, high = first.values.min(), first.values.max()
    other_low, other_high = second.values.min(), second.values.max()
    return [
        (min(first.limits[0], other_low), other_high),
        (max(first.limits[1], other_high), other_low),
        (high, min(second.limits[0], low)),
        (low, max(second.limits[1], high)),
    ]


def _ends(top: np.ndarray, bottom: np.ndarray, unseen: Sequence[Sequence[float]]) -> Range:
    """Bounds the ratio of two means, allowing for any one of the `unseen` episodes."""
    count = len(top)
    if count < 2:
        return -math.inf, math.inf
    # The unseen episode's weight is Beta(1, N). Its quantiles stand in for draws, and add no noise.
    weight = 1 - (np.arange(1, DRAWS + 1) / DRAWS) ** (1 / count)
    seen = _reweighted(np.stack([top, bottom]))
    tops, bottoms = seen[:, None] * (1 - weight) + np.transpose(unseen)[..., None] * weight
    positive = bottoms > 0
    ratios = tops / np.where(positive, bottoms, 1)
    rank = round(TAIL * DRAWS)
    lows = np.partition(np.where(positive, ratios, -np.inf), rank - 1)[:, rank - 1]
    highs = np.partition(np.where(positive, ratios, np.inf), -rank)[:, -rank]
    return float(lows.min()), float(highs.max())


def _reweighted(columns: np.ndarray) -> np.ndarray:
    """Takes (2, N), and returns (2, DRAWS): the means under Dirichlet weights."""
    centre = columns.mean(1, keepdims=True)
    deviations, count = columns - centre, columns.shape[1]
    if count > _MAX_GROUPS:  # episodes share a weight at random, which bounds time and memory
        groups = np.random.default_rng(0).permutation(count) % _MAX_GROUPS
        deviations = np.array([np.bincount(groups, d) for d in deviations]) * _MAX_GROUPS / count
    return centre + deviations @ _dirichlet(deviations.shape[1])


@functools.lru_cache(maxsize=4)
def _dirichlet(count: int) -> np.ndarray:
    return np.random.default_rng(0).dirichlet(np.ones(count), DRAWS).T
