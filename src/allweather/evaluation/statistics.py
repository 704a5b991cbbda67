"""From per-episode rows to scores with intervals."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from allweather.core.errors import InputError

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
        suite: The suite's name.
        adapter: The adapter's name, or None for the bare policy.
        scene: The scene that the suite was applied to.
        returns: The return of each episode, in order; 1 or 0 where the metric is success.
        mean: Their mean.
        recovery: That mean over the bare policy's clean mean; None if the latter is not positive.
            Both first have `baseline` subtracted.
        metric: What `returns` holds.
        baseline: A random policy's mean return on the same episodes, outside dm_control.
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


def recovery(returns: Sequence[float], clean: Sequence[float]) -> Estimate | None:
    """Returns mean(returns) / mean(clean). Episodes are resampled in pairs, as they were run.

    >>> recovery([450, 900], [500, 1000])
    Estimate(value=0.9, interval=(0.9, 0.9))
    """
    if np.mean(clean) <= 0:
        return None
    means = resample_means([returns, clean], np.random.default_rng(0))
    return to_estimate(ratio(*means), varies=len(clean) > 1)


def mean(returns: Sequence[float]) -> Estimate:
    """Returns the mean with its interval."""
    (means,) = resample_means([returns], np.random.default_rng(0))
    return to_estimate(means, varies=len(returns) > 1)


def resample_means(columns: Sequence[Sequence[float]], rng: np.random.Generator) -> np.ndarray:
    """Returns (len(columns), 1 + RESAMPLES): each column's mean as measured, then in resamples.

    A resample draws the same episodes from every column.
    """
    values = np.array(columns, float)
    episodes = values.shape[1]
    parts = [values.mean(1, keepdims=True)]
    step = max(_DRAWS_AT_ONCE // episodes, 1)
    for start in range(0, RESAMPLES, step):
        drawn = rng.integers(episodes, size=(min(step, RESAMPLES - start), episodes))
        parts.append(np.array([column[drawn].mean(1) for column in values]))
    return np.concatenate(parts, axis=1)


def ratio(means: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Divides. With sparse rewards a resample may hold no clean reward, and then has no bound."""
    return np.divide(means, clean, out=np.full(means.shape, np.inf), where=clean > 0)


def to_estimate(scores: np.ndarray, varies: bool) -> Estimate:
    """Takes (1 + RESAMPLES,) scores. Resamples give no interval unless their input `varies`."""
    low, high = np.quantile(scores[1:], [0.025, 0.975], method="nearest")
    interval = (float(low), float(high)) if varies and high < np.inf else None
    return Estimate(float(scores[0]), interval)


def summarise(rows: Iterable[Mapping[str, Any]], metric: Metric = "return") -> list[Score]:
    """Scores each condition of one evaluation, on the episodes that every condition has."""
    conditions: dict[tuple[str, str | None, str], dict[int, Mapping[str, Any]]] = defaultdict(dict)
    random: dict[int, float] = {}
    hashes: dict[str, str] = {}
    for row in rows:
        if hashes.setdefault(row["suite"], row["suite_hash"]) != row["suite_hash"]:
            raise InputError(
                f"These results hold two definitions of the suite {row['suite']!r}, which do not "
                "compare. Evaluate into a new folder."
            )
        if not row.get("baseline"):
            conditions[row["suite"], row["adapter"], row["scene"]][row["episode"]] = row
        elif metric == "return":
            random[row["episode"]] = row["return"]
    shared = sorted(set.intersection(*map(set, conditions.values())))
    shared = [i for i in shared if i in random or not random]
    floor = np.array([random.get(i, 0.0) for i in shared])
    baseline = float(floor.mean()) if random else None

    def column(key: tuple[str, str | None, str], name: str) -> tuple[float, ...]:
        return tuple(float(conditions[key][i].get(name) or 0) for i in shared)

    has_success = any(
        r.get("success") is not None for rs in conditions.values() for r in rs.values()
    )
    clean = next(column(key, metric) for key in conditions if key[:2] == ("clean", None))
    scores = []
    for key in conditions:
        values = column(key, metric)
        share = recovery(list(values - floor), list(clean - floor))
        success = float(np.mean(column(key, "success"))) if has_success else None
        scores.append(Score(*key, values, mean(values), share, metric, baseline, success))
    return scores
