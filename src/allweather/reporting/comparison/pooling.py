"""Means and interquartile means over tasks and seeds, with stratified-bootstrap intervals.

The bootstrap is that of Agarwal et al. 2021 (Deep Reinforcement Learning at the Edge of the
Statistical Precipice): the tasks stay, and each task's runs are drawn anew. We then draw each
run's episodes anew as well, so that a single seed has an interval too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from allweather.evaluation import statistics
from allweather.evaluation.statistics import RESAMPLES, Estimate, ratio, resample_means, to_estimate


@dataclass(frozen=True)
class RunScores:
    """One run's episodes. Its score is their mean, over that of `clean` if that is given."""

    values: Sequence[float]
    clean: Sequence[float] | None = None

    def means(self, rng: np.random.Generator) -> np.ndarray:
        """Returns (2, 1 + RESAMPLES): the two means as measured, then in paired resamples."""
        return resample_means([self.values, self.clean or [1.0] * len(self.values)], rng)


Tasks = Sequence[Sequence[RunScores]]


def mean(tasks: Tasks) -> Estimate | None:
    """Returns the mean of the tasks' scores, or None if a clean mean is not positive.

    A task's score is the mean over its runs, over their clean mean. Each task weighs the same,
    as does each of its runs, whatever its episodes.

    >>> mean([[RunScores([1, 3]), RunScores([6])], [RunScores([10, 10])]]).value
    7.0
    """
    if len(tasks) == len(tasks[0]) == 1:  # then it is the evaluation's estimate
        run = tasks[0][0]
        if run.clean is None:
            return statistics.mean(run.values)
        return statistics.recovery(run.values, run.clean)
    return _estimate(tasks, lambda drawn: np.mean([ratio(*t.mean(1)) for t in drawn], axis=0))


def interquartile_mean(tasks: Tasks) -> Estimate | None:
    """Returns the mean of all runs' scores without their lowest and highest quarter, rounded down.

    >>> interquartile_mean([[RunScores([score]) for score in (0, 4, 6, 100)]]).value
    5.0
    """
    cut = sum(map(len, tasks)) // 4
    if not cut and all(len(runs) == 1 for runs in tasks):
        return mean(tasks)

    def middle(drawn: list[np.ndarray]) -> np.ndarray:
        scores = np.sort(np.concatenate([ratio(*task) for task in drawn]), axis=0)
        trimmed = scores[cut : len(scores) - cut].mean(0)
        # A run with nothing to lose has no recovery, and must not be trimmed away as the best.
        trimmed[0] = trimmed[0] if scores[-1, 0] < np.inf else np.inf
        return trimmed

    return _estimate(tasks, middle)


def _estimate(tasks: Tasks, score: Callable[[list[np.ndarray]], np.ndarray]) -> Estimate | None:
    """`score` takes (2, runs, 1 + RESAMPLES) for each task, and returns (1 + RESAMPLES,)."""
    rng, drawn = np.random.default_rng(0), []
    for runs in tasks:
        means = np.stack([run.means(rng) for run in runs], axis=1)
        shape = len(runs), RESAMPLES
        # A run that is drawn twice gets two resamples of its episodes.
        resampled = means[
            :, rng.integers(len(runs), size=shape), 1 + rng.integers(shape[1], size=shape)
        ]
        drawn.append(np.concatenate([means[..., :1], resampled], axis=2))
    scores = score(drawn)
    varies = all(len(runs) > 1 or len(runs[0].values) > 1 for runs in tasks)
    return None if scores[0] == np.inf else to_estimate(scores, varies)
