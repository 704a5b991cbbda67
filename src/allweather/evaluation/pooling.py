"""Scores with intervals, pooled over training seeds and tasks.

The mean and the interquartile mean are those of Agarwal et al. 2021 (Deep Reinforcement Learning at
the Edge of the Statistical Precipice). Their bootstrap is too narrow with few seeds, so the
intervals add up, in squares, each task's uncertainty from its episodes and from its seeds.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from allweather.evaluation.intervals import DRAWS, TAIL, Estimate, Sample, mean_ends, share_ends


class RunScores(NamedTuple):
    """One run's episodes. Its score is their mean, over that of `clean` if that is given.

    Attributes:
        floor: The random policy's return in each episode, from which a share counts.
        episodes: What tells each episode. Runs that share one met the same start and corruption.
    """

    sample: Sample
    clean: Sample | None = None
    floor: Sequence[float] = ()
    episodes: Sequence[Hashable] = ()


Tasks = Sequence[Sequence[RunScores]]


class _Task(NamedTuple):
    """A task's score and its distance to each end of its interval from the episodes alone.

    Attributes:
        runs: Each run's score, which is infinite if it has nothing to lose.
        t_margin: The distance that a t interval of its episodes has.
        seed_error: The score's standard error from the spread of its runs.
    """

    value: float
    below: float
    above: float
    runs: np.ndarray
    t_margin: float
    seed_error: float


def mean(tasks: Tasks) -> Estimate | None:
    """Returns the mean of the tasks' scores, or None if a clean mean is not above its floor.

    A task's score is the mean over its runs, over their clean mean. Each task weighs the same,
    as does each of its runs, whatever its episodes.
    """
    scored = [_score(runs) for runs in tasks]
    value = float(np.mean([task.value for task in scored]))
    if not np.isfinite(value):
        return None
    below, above = np.linalg.norm(_margins(scored), axis=1) / len(tasks)
    return _within_limits(value, value - below, value + above, tasks)


def interquartile_mean(tasks: Tasks) -> Estimate | None:
    """Returns the mean of all runs' scores less the lowest and highest quarter, rounded down."""
    cut = sum(map(len, tasks)) // 4
    if not cut and all(len(runs) == 1 for runs in tasks):
        return mean(tasks)
    scored = [_score(runs) for runs in tasks]
    scores = np.concatenate([task.runs for task in scored])
    if not np.isfinite(scores).all():  # such a run must not be trimmed away as the best
        return None

    def middle(runs: np.ndarray) -> np.ndarray:
        return np.sort(runs)[..., cut : len(scores) - cut].mean(-1)

    value, margins = float(middle(scores)), _margins(scored)
    if not np.isfinite(margins).all():
        return Estimate(value, None)
    # Each task's runs move together, as far as the interval of its mean allows.
    normal = np.random.default_rng(0).standard_normal((DRAWS, len(tasks))) / ndtri(1 - TAIL)
    shifts = np.repeat(margins[:, None] * normal, list(map(len, tasks)), axis=2)
    lows, highs = middle(scores + shifts)
    return _within_limits(value, np.quantile(lows, TAIL), np.quantile(highs, 1 - TAIL), tasks)


def _margins(tasks: Sequence[_Task]) -> np.ndarray:
    """Returns (2, tasks): the distances to each end, with Welch's t for the spread of the seeds."""
    margins = np.array([[task.below, task.above] for task in tasks]).T
    if len(tasks) > 1:  # a limit cuts a task's margin short, but cuts that of a sum less
        margins = np.maximum(margins, [task.t_margin for task in tasks])
    errors = np.array([task.seed_error for task in tasks])
    if not errors.any():
        return margins
    weights = (errors / errors.max()) ** 2
    freedom = weights.sum() ** 2 / np.sum(weights**2 / [max(len(t.runs) - 1, 1) for t in tasks])
    return np.hypot(margins, stdtrit(freedom, 1 - TAIL) * errors)


def _score(runs: Sequence[RunScores]) -> _Task:
    floors = [np.array(run.floor or [0.0] * len(run.sample.values)) for run in runs]
    tops = [run.sample.values - floor for run, floor in zip(runs, floors, strict=True)]
    sample = _average([run.sample for run in runs], runs)
    if cleans := [run.clean for run in runs if run.clean]:
        bottoms = [clean.values - floor for clean, floor in zip(cleans, floors, strict=True)]
        low, high = share_ends(sample, _average(cleans, runs), _by_episode(floors, runs))
    else:
        bottoms = [np.ones_like(top) for top in tops]
        low, high = mean_ends(sample)
    top, bottom = (np.array([column.mean() for column in side]) for side in (tops, bottoms))
    scores = np.divide(top, bottom, out=np.full(len(runs), np.inf), where=bottom > 0)
    if bottom.mean() <= 0:
        return _Task(np.inf, np.inf, np.inf, scores, 0, 0)
    value = top.mean() / bottom.mean()
    residuals = [(t - value * b) / bottom.mean() for t, b in zip(tops, bottoms, strict=True)]
    by_episode = _by_episode(residuals, runs)
    t_margin = stdtrit(max(len(by_episode) - 1, 1), 1 - TAIL) * _error(by_episode)
    seed_error = _error(np.array([column.mean() for column in residuals]))
    return _Task(value, max(value - low, 0), max(high - value, 0), scores, t_margin, seed_error)


def _error(values: np.ndarray) -> float:
    """Returns the standard error of the mean, or 0 for one value."""
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0


def _average(samples: Sequence[Sample], runs: Sequence[RunScores]) -> Sample:
    """Averages the runs episode by episode.

    An unseen extreme befalls all of them if they rise and fall together, or have not been seen to
    vary. It befalls only one if they are independent, which divides their variance by their count.
    """
    if len(samples) == 1:
        return samples[0]
    values = _by_episode([sample.values for sample in samples], runs)
    independent = 1.0
    if any(np.ptp(sample.values) for sample in samples):
        variance = np.mean([sample.values.var() for sample in samples])
        independent = max(variance / max(values.var(), variance / len(samples)), 1)
    seen = np.array([values.min(), values.max()])
    worst, best = seen + (np.array(_limits(samples)) - seen) / independent
    return Sample(values, (worst, best))


def _by_episode(columns: Sequence[np.ndarray], runs: Sequence[RunScores]) -> np.ndarray:
    """Returns a value for each episode of any run. Their mean is that of the runs' means."""
    places: dict[Hashable, int] = {}
    indices = [
        [places.setdefault(episode, len(places)) for episode in run.episodes or range(len(column))]
        for column, run in zip(columns, runs, strict=True)
    ]
    total = np.zeros(len(places))
    for column, index in zip(columns, indices, strict=True):
        total += column.mean()
        total[index] += (column - column.mean()) * len(places) / len(column)
    return total / len(runs)


def _limits(samples: Sequence[Sample]) -> tuple[float, float]:
    return min(s.limits[0] for s in samples), max(s.limits[1] for s in samples)


def _within_limits(value: float, low: float, high: float, tasks: Tasks) -> Estimate:
    """Keeps a rate between 0 and 1, and what was never negative from being so."""
    runs = [run for task in tasks for run in task]
    if not np.isfinite(high - low):
        return Estimate(float(value), None)
    if all(run.sample.limits[0] >= 0 and not any(run.floor) for run in runs):
        low = max(low, 0)
    if all(run.sample.limits == (0, 1) and not run.clean for run in runs):
        high = min(high, 1)
    return Estimate.between(value, low, high)
