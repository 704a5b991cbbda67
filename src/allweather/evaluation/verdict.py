"""Scores as sentences, for the terminal and the report alike."""

from collections.abc import Sequence

import numpy as np

from allweather.evaluation.intervals import Estimate
from allweather.evaluation.statistics import Score, SeveritySweep

_MEASURES = {
    "return": "return",
    "success": "success rate",
    "success_once": "rate of success at any step",
}


def format_interval(estimate: Estimate, style: str = ".1%") -> str:
    """Writes the two ends, or nothing if there is no interval.

    >>> format_interval(Estimate(0.9, (0.555, 0.997)))
    '55.5 to 99.7%'
    """
    return " to ".join(_number(end, style) for end in estimate.interval or ()).replace("% ", " ")


def format_estimate(estimate: Estimate, style: str = ".1%") -> str:
    """Writes a value with its interval. `style` is a format such as ".0%" or "+.2f".

    >>> format_estimate(Estimate(1, (0.69, 1)), ".0%"), format_estimate(Estimate(3, None), ".0f")
    ('100% (69 to 100%)', '3 (no interval)')
    """
    return f"{_number(estimate.value, style)} ({format_interval(estimate, style) or 'no interval'})"


def _number(value: float, style: str) -> str:
    return format(value, style.replace(".", "z."))  # never -0


def verdict(scores: Sequence[Score], sweeps: Sequence[SeveritySweep] = ()) -> list[str]:
    """Says what each suite costs, what the adapter wins back, and what it does to clean input."""
    clean, *others = scores
    bare = {score.suite: score for score in others if score.adapter is None}
    adapted = {score.suite: score for score in scores if score.adapter is not None}
    full_scene = bare.pop("clean", None)
    earns = _earns(clean, number_style(scores))
    if clean.recovery is None:
        return [f"{earns}, so it has nothing to lose.", *_successes(scores)]
    lines = []
    whole = measure(clean) if clean.baseline is None else "lead over a random policy"
    for suite, score in bare.items():
        line = f"Under {suite} the policy keeps {_share(score)} of its clean {whole}"
        if suite in adapted:
            line += f"; behind the adapter, {_share(adapted[suite])}"
        lines.append(line + ".")
    lines.append(
        f"{earns}." if clean.baseline is None else f"{earns}; shares count from the latter."
    )
    if full_scene:
        lines.append(
            f"Colour and video suites start from the full scene, on which the bare policy keeps "
            f"{_share(full_scene)} even when it is clean."
        )
    lines += _weakest(sweeps, measure(clean))
    if "clean" in adapted:
        lines.append(f"On clean input it keeps {_share(adapted['clean'])} behind the adapter.")
    lines += _successes(scores)
    if any(
        score.recovery and np.ptp(score.recovery.interval or (0, np.inf)) > 2 for score in others
    ):
        lines.append("These episodes are too few to bound every share, so run more.")
    return lines


def measure(score: Score) -> str:
    return _MEASURES[score.metric]


def number_style(scores: Sequence[Score]) -> str:
    """The format of the means. Those of a user's environment may be small."""
    if scores[0].metric != "return":
        return ".0%"
    largest = max(abs(score.mean.value) for score in scores)
    if 0 < largest < 0.1:
        return ".3g"
    return ".2f" if largest < (10 if scores[0].baseline is None else 50) else ".0f"


def subject(score: Score) -> str:
    """Starts a sentence about a condition."""
    where = "On clean input" if score.suite == "clean" else f"Under {score.suite}"
    return f"{where} the policy" + ("" if score.adapter is None else " behind the adapter")


def _earns(clean: Score, style: str) -> str:
    score = format_estimate(clean.mean, style)
    sentence = {
        "return": f"The policy earns {score} on clean input",
        "success": f"The policy succeeds in {score} of clean episodes",
        "success_once": f"The policy succeeds at some step in {score} of clean episodes",
    }[clean.metric]
    if clean.baseline is None:
        return sentence
    return f"{sentence} and a random one {_number(clean.baseline, style)}"


def _successes(scores: Sequence[Score]) -> list[str]:
    """Gives both rates for the first condition in which success came and went."""
    for score in scores:
        if score.success_once is not None and score.success_once != score.success:
            once, at_end = score.rate("success_once"), score.rate("success")
            return [
                f"{subject(score)} succeeds at any step in {format_estimate(once, '.0%')} of "
                f"episodes, and at the end in {format_estimate(at_end, '.0%')}. The metric "
                "`success_once` scores the first, and `success` the second."
            ]
    return []


def _weakest(sweeps: Sequence[SeveritySweep], score: str) -> list[str]:
    """Names the operator that halves the score soonest, without the adapter and with it."""
    lines = []
    for adapted, who in ((False, "The policy"), (True, "Behind the adapter, it")):
        side = [sweep for sweep in sweeps if sweep.adapted == adapted]
        if halved := [(sweep.half, sweep.operator) for sweep in side if sweep.half is not None]:
            severity, operator = min(halved)
            lines.append(f"{who} loses half its {score} soonest to {operator}, at {severity:.2f}.")
        elif side:
            lines.append(f"{who} keeps over half its {score} at every severity that was tried.")
    return lines


def _share(score: Score) -> str:
    return format_estimate(score.recovery) if score.recovery else ""
