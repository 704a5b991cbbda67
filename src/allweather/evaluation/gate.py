"""`fail_under`: a check that passes only on evidence."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from allweather.evaluation.decision import chance
from allweather.evaluation.intervals import TAIL, Sample, share, share_ends
from allweather.evaluation.statistics import Score, sample
from allweather.evaluation.verdict import format_estimate, measure, number_style, subject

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
    if clean.mean.value <= floor.mean():
        return [f"The policy does no better than a random one: {figures}."]
    has_adapter = any(score.adapter is not None for score in scores)
    judged = {s.suite: s for s in reversed(scores) if (s.adapter is not None) == has_adapter}
    found = [_shortfall(judged[suite], clean, floor, threshold) for suite in suites or ["clean"]]
    failures = [failure for failure in found if failure]
    if chance(lead) >= TAIL:
        needed = _needed(len(lead), lambda copies: chance(np.tile(lead, copies)) < TAIL / 10)
        doubt = f"The policy is not shown to beat a random one: {figures}."
        failures.insert(0, f"{doubt} To tell that needs {needed}.")
    return failures


def _shortfall(score: Score, clean: Score, floor: np.ndarray, threshold: float) -> str | None:
    samples = [sample(s.returns, s.metric, clean.returns, floor.tolist()) for s in (score, clean)]

    def lower_end(copies: int) -> float:
        """That of the share's interval, had each episode come this many times."""
        if score is clean:  # its own share is 1, whatever the episodes
            return 1.0
        top, bottom = (Sample(np.tile(s.values, copies), s.limits) for s in samples)
        return share_ends(top, bottom, np.tile(floor, copies))[0]

    if lower_end(1) >= threshold:
        return None
    estimate = share(samples[0], samples[1], floor)
    assert estimate
    keeps = f"{subject(score)} keeps {format_estimate(estimate)} of its lead over a random policy"
    if estimate.value <= threshold:
        return f"{keeps}, which is not over {threshold:.1%}."
    target = threshold + _HEADROOM * (estimate.value - threshold)
    needed = _needed(len(floor), lambda copies: lower_end(copies) >= target)
    return f"{keeps}. To show {threshold:.1%} needs {needed}."


def _needed(episodes: int, suffices: Callable[[int], bool]) -> str:
    """Says how many episodes would do, given whether so many copies of these would."""
    for count in _COUNTS:
        if count > episodes and suffices(math.ceil(count / episodes)):
            return f"about {count} episodes"
    return f"over {_COUNTS[-1]} episodes"
