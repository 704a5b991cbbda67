"""`fail_under`: a check that passes only on evidence."""

import math
from collections.abc import Sequence

import numpy as np

from allweather.evaluation.decision import chance
from allweather.evaluation.intervals import TAIL, Estimate, Sample, share, share_ends
from allweather.evaluation.statistics import Score, sample
from allweather.evaluation.verdict import format_estimate, measure, number_style

_COUNTS = (10, 20, 30, 40, 50, 70, 100, 150, 200, 300, 500, 700, 1000, 2000, 5000, 10_000)
# New episodes will not be quite like these, so the count aims this far above the threshold, as a
# part of the way to the estimate.
_HEADROOM = 0.25


def gate(
    scores: Sequence[Score], suites: Sequence[str], random: Sequence[float], threshold: float
) -> list[str]:
    """Returns a sentence for each suite that is not shown to keep `threshold` of the clean score.

    The share is that behind the adapter, if there is one. It counts from `random`, the random
    policy's score in each episode.
    """
    clean = scores[0]
    floor = np.array(random or [0.0] * len(clean.returns))
    lead, style = np.subtract(clean.returns, floor), number_style(scores)
    figures = (
        f"its clean {measure(clean)} is {format_estimate(clean.mean, style)}, against "
        f"{floor.mean():{style}}"
    )
    if lead.mean() <= 0:
        return [f"The policy does no better than a random one: {figures}."]
    has_adapter = any(score.adapter is not None for score in scores)
    judged = {s.suite: s for s in reversed(scores) if (s.adapter is not None) == has_adapter}
    found = [_shortfall(judged[suite], clean, floor, threshold) for suite in suites or ["clean"]]
    failures = [failure for failure in found if failure]
    if chance(lead) >= TAIL:
        failures.insert(
            0, f"These episodes do not show that the policy beats a random one: {figures}."
        )
    return failures


def _shortfall(score: Score, clean: Score, floor: np.ndarray, threshold: float) -> str | None:
    estimate = share(*_samples(score, clean, floor, 1), floor)
    assert estimate
    if score is clean:  # its own share is 1, whatever the episodes
        estimate, low = Estimate(1.0, (1.0, 1.0)), 1.0
    else:
        low = _lower_end(score, clean, floor, 1)
    if low >= threshold:
        return None
    who = "the policy" if score.adapter is None else "the policy behind the adapter"
    keeps = (
        f"Under {score.suite} {who} keeps {format_estimate(estimate)} of its clean lead over a "
        "random policy"
    )
    if estimate.value <= threshold:
        return f"{keeps}, which is not over {threshold:.1%}."
    episodes = len(floor)
    target = threshold + _HEADROOM * (estimate.value - threshold)
    counts = (count for count in _COUNTS if count > episodes)
    enough = (
        n for n in counts if _lower_end(score, clean, floor, math.ceil(n / episodes)) >= target
    )
    needed = next((f"about {count}" for count in enough), f"over {_COUNTS[-1]}")
    return f"{keeps}. That is too unsure to show {threshold:.1%}, which needs {needed} episodes."


def _lower_end(score: Score, clean: Score, floor: np.ndarray, copies: int) -> float:
    """Returns the lower end of the share's interval, had each episode come `copies` times."""
    return share_ends(*_samples(score, clean, floor, copies), np.tile(floor, copies))[0]


def _samples(score: Score, clean: Score, floor: np.ndarray, copies: int) -> tuple[Sample, Sample]:
    first, second = (
        sample(s.returns, s.metric, clean.returns, floor.tolist()) for s in (score, clean)
    )
    return (
        Sample(np.tile(first.values, copies), first.limits),
        Sample(np.tile(second.values, copies), second.limits),
    )
