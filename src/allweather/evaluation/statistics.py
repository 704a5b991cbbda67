"""The scores of one evaluation and of its severity sweeps."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from statistics import fmean
from typing import Any, Literal

from allweather.evaluation.intervals import Estimate, Sample, gain, mean, share

Metric = Literal["return", "success", "success_once"]
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Score:
    """How a policy did in one condition.

    Attributes:
        adapter: The adapter's name, or None for the bare policy.
        scene: The scene that the suite was applied to.
        returns: The return of each episode, in order; 1 or 0 where the metric is a success.
        recovery: Their mean over the bare policy's clean mean; None if the latter is not positive.
            Both first have `baseline` subtracted.
        baseline: A random policy's mean score on the same episodes, where shares count from it.
        success: The share of episodes that ended in success, if the environment tells.
        success_once: The share that succeeded at any step, if the rows tell.
        gain: With an adapter, the mean's rise over the bare policy's under the same suite.
        rows: Those of the episodes.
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
    success_once: float | None = None
    gain: Estimate | None = None
    rows: Sequence[Row] = field(default=(), repr=False, compare=False)

    def rate(self, metric: Metric) -> Estimate:
        """Returns `success` or `success_once` with its interval."""
        return mean(Sample.of_successes(column(self.rows, metric)))


def column(rows: Iterable[Row], metric: Metric) -> tuple[float, ...]:
    """Returns each episode's score. One that never told of success has failed."""
    return tuple(float(row.get(metric) or 0) for row in rows)


def sample(
    values: Sequence[float], metric: Metric, clean: Sequence[float], random: Sequence[float]
) -> Sample:
    if metric == "return":
        return Sample.of_returns(values, clean, random)
    return Sample.of_successes(values)


def summarise(
    rows: Iterable[Row], metric: Metric = "return", from_baseline: bool = True
) -> list[Score]:
    """Scores each condition of one evaluation. All have the same episodes, in the same order."""
    conditions, baseline_rows = defaultdict(list), []
    for row in rows:
        if row.get("baseline"):
            baseline_rows.append(row)
        else:
            conditions[row["suite"], row["adapter"], row["scene"]].append(row)
    random = column(baseline_rows, metric) if from_baseline else ()
    values = {key: column(group, metric) for key, group in conditions.items()}
    bare = {key[0]: key for key in reversed(conditions) if key[1] is None}  # the first counts
    clean = bare["clean"]
    samples = {key: sample(values[key], metric, values[clean], random) for key in conditions}
    played = [row for group in conditions.values() for row in group]
    scores = []
    for key, group in conditions.items():
        suite, adapter, _ = key
        is_paired = adapter is not None and suite in bare
        score = Score(
            *key,
            values[key],
            mean(samples[key]),
            share(samples[key], samples[clean], random or 0.0),
            metric,
            fmean(random) if random else None,
            _rate(group, "success", played),
            _rate(group, "success_once", played),
            gain(samples[key], samples[bare[suite]]) if is_paired else None,
            group,
        )
        scores.append(score)
    return scores


def _rate(rows: Sequence[Row], metric: Metric, played: Sequence[Row]) -> float | None:
    """An environment may tell of success only when it comes. Older rows lack `success_once`."""
    if all(row.get(metric) is None for row in played):
        return None
    if any(row.get(metric) is None and row.get("success") is not None for row in rows):
        return None
    return fmean(column(rows, metric))


def pairs(scores: Sequence[Score]) -> list[tuple[Score, Score]]:
    """Returns each suite's score without the adapter and with it. Clean comes first."""
    bare = {score.suite: score for score in reversed(scores) if score.adapter is None}
    return [(bare[score.suite], score) for score in scores if score.adapter is not None]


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
