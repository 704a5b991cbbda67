"""Whether to deploy an adapter, from the same episodes with it and without it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtr

from allweather.evaluation.intervals import TAIL
from allweather.evaluation.statistics import Score, column, pairs
from allweather.evaluation.verdict import format_estimate, measure, number_style

Decision = Literal["deploy", "do not deploy", "undecided"]

MARGIN = 0.03  # a change under this share of the clean score is neither harm nor help
MIN_EPISODES = 5  # to deploy
_DOUBT_MARGIN = 0.05
_DOUBT_LEVEL = 0.1
_LARGE_LOSS = 0.2


def chance(differences: np.ndarray) -> float:
    """Returns the p-value of a one-sided t-test that paired differences are above 0 on average.

    >>> round(chance(np.array([1, 2, 3])), 4)
    0.0371
    """
    count, mean = len(differences), differences.mean()
    if count < 2:
        return 1.0
    error = differences.std(ddof=1) / count**0.5
    if error == 0:
        return 0.0 if mean > 0 else 1.0
    return float(stdtr(count - 1, -mean / error))


@dataclass(frozen=True)
class Change:
    """What the adapter does to one measure under one suite.

    Attributes:
        gains: Each episode's score with the adapter, less that without it.
        scale: The bare policy's clean score, counted from the baseline.
        figures: The two scores, in words.
    """

    suite: str
    gains: np.ndarray
    scale: float
    figures: str

    def helps(self, level: float) -> bool:
        return self.gains.mean() > MARGIN * self.scale and chance(self.gains) < level

    def harms(self, level: float) -> bool:
        return self.loss > MARGIN * self.scale and chance(-self.gains) < level

    def may_harm(self) -> bool:
        """Whether a loss is fairly sure, large, or offset by no episode that went better."""
        if self.loss <= _DOUBT_MARGIN * self.scale:
            return False
        is_large = self.loss >= _LARGE_LOSS * self.scale
        return self.harms(_DOUBT_LEVEL) or is_large or self.gains.max() <= 0

    @property
    def loss(self) -> float:
        return -float(self.gains.mean())

    def __str__(self) -> str:
        side, count = "better", np.sum(self.gains > 0)
        if self.loss > 0:
            side, count = "worse", np.sum(self.gains < 0)
        return f"{self.figures}, and {side} in {count} of {len(self.gains)} paired episodes"


def decide(
    scores: Sequence[Score], swept: Sequence[Score] = ()
) -> tuple[Decision | None, str | None]:
    """Returns the decision and a sentence that says why, or two Nones if there is no adapter.

    The scores of a severity sweep, `swept`, count only where they show harm.
    """
    if not (paired := pairs(scores)):
        return None, None
    changes = [_score_change(bare, adapted, scores) for bare, adapted in paired]
    watched = list(changes)
    if scores[0].metric == "return" and scores[0].success is not None:
        watched += [_success_change(bare, adapted, scores[0]) for bare, adapted in paired]
    # Clean input has half of the 5% of false alarms, and the suites share the other half.
    suites = len(changes) - 1
    harms = [c for c in watched if c.harms(TAIL if c.suite == "clean" else TAIL / suites)]
    steps = [_score_change(bare, adapted, scores) for bare, adapted in pairs(swept)]
    harms += [change for change in steps if change.harms(TAIL / (suites + len(steps)))]
    if harms:
        return "do not deploy", f"The adapter does harm {_where(harms)} {harms[0]}."
    if doubts := [change for change in watched if change.may_harm()]:
        return "undecided", (
            f"The adapter may do harm {_where(doubts)} {doubts[0]}, which could be chance, so run "
            "more episodes."
        )
    if len(scores[0].returns) < MIN_EPISODES:
        return "undecided", f"It takes {MIN_EPISODES} episodes or more to judge an adapter."
    changes.sort(key=lambda change: change.loss)
    if helps := [change for change in changes if change.helps(2 * TAIL / len(changes))]:
        return "deploy", f"The adapter shows no harm, and helps {_where(helps)} {helps[0]}."
    if -changes[0].loss > MARGIN * changes[0].scale:
        return "undecided", (
            f"The adapter may help {_where(changes[:1])} {changes[0]}, which could be chance, so "
            "run more episodes."
        )
    return "undecided", f"The adapter raises no score by more than {MARGIN:.0%} of the clean one."


def _score_change(bare: Score, adapted: Score, scores: Sequence[Score]) -> Change:
    clean, style = scores[0], number_style(scores)
    figures = (
        f"the {measure(clean)} is {format_estimate(adapted.mean, style)} with it and "
        f"{format_estimate(bare.mean, style)} without"
    )
    scale = abs(clean.mean.value - (clean.baseline or 0))
    return Change(bare.suite, np.subtract(adapted.returns, bare.returns), scale, figures)


def _success_change(bare: Score, adapted: Score, clean: Score) -> Change:
    """A shaped return can stay as it was while the task is no longer done."""
    before, after = (format_estimate(s.rate("success"), ".0%") for s in (bare, adapted))
    gains = np.subtract(column(adapted.rows, "success"), column(bare.rows, "success"))
    figures = f"the success rate is {after} with it and {before} without"
    return Change(bare.suite, gains, clean.success or 0, figures)


def _where(changes: Sequence[Change]) -> str:
    """Names the suites, and leads up to the figures of the first."""
    first, *others = dict.fromkeys(change.suite for change in changes)
    place = "on clean input" if first == "clean" else f"under {first}"
    if not others:
        return f"{place}:"
    return f"in {1 + len(others)} conditions: {place}"
