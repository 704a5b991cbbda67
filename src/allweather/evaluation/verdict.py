"""Scores as sentences and as a table, for the terminal and the report alike."""

from collections.abc import Sequence

from allweather.evaluation.severity import SeveritySweep
from allweather.evaluation.statistics import Estimate, Score

COLUMNS = ("Suite", "Adapter", "Scene", "Return", "95% interval", "Of clean", "95% interval")
HARM_BELOW = 0.97
FEW_EPISODES = 10


def verdict(scores: Sequence[Score], sweeps: Sequence[SeveritySweep] = ()) -> list[str]:
    """Says what each suite costs, what the adapter wins back, and what it does to clean input."""
    clean, *others = scores
    bare = {score.suite: score for score in others if score.adapter is None}
    adapted = {score.suite: score for score in scores if score.adapter is not None}
    full_scene = bare.pop("clean", None)
    style = number_style(scores)
    earns = f"The policy earns {clean.mean.value:{style}} on clean input"
    if clean.metric == "success":
        earns = f"The policy succeeds in {clean.mean.value:{style}} of clean episodes"
    if clean.baseline is not None:
        earns += f" and a random one {clean.baseline:{style}}"
    if clean.recovery is None:
        return [f"{earns}, so it has nothing to lose."]
    lines = []
    for suite, score in bare.items():
        line = f"Under {suite} the policy keeps {_share(score)} of its clean {measure(clean)}"
        if suite in adapted:
            line += f"; behind the adapter, {_share(adapted[suite])}"
        lines.append(line + ".")
    if clean.baseline is not None:
        lines.append(f"{earns}; shares count from the latter.")
    elif not bare:
        lines.append(f"{earns}.")
    if full_scene:
        lines.append(
            f"Colour and video suites start from the full scene, on which the bare policy keeps "
            f"{_share(full_scene)} even when it is clean."
        )
    lines += _weakest(sweeps)
    if "clean" in adapted and (kept := adapted["clean"].recovery):
        if kept.value < HARM_BELOW:
            unsure = kept.interval is None or kept.interval[1] >= 1
            lines.append(
                f"The adapter makes clean input worse: the policy keeps {kept.value:.1%} there"
                + (", though these episodes cannot rule out chance." if unsure else ".")
            )
        else:
            lines.append(f"On clean input it keeps {kept.value:.1%} behind the adapter.")
    if len(clean.returns) < FEW_EPISODES:
        lines.append(f"With under {FEW_EPISODES} episodes, intervals tend to be too narrow.")
    return lines


def shortfalls(scores: Sequence[Score], suites: Sequence[str], least: float) -> list[str]:
    """Names each suite whose recovery, or bare share without an adapter, is not `least` or more."""
    adapted = any(score.adapter is not None for score in scores)
    lines = []
    for suite in suites:
        score = next(s for s in scores if (s.suite, s.adapter is not None) == (suite, adapted))
        what = f"Under {suite} the {'recovery' if adapted else 'share of the clean score'}"
        if score.recovery is None:
            lines.append(f"{what} cannot be computed, as the clean score leaves nothing to lose.")
        elif not score.recovery.value >= least:
            lines.append(f"{what} is {score.recovery.value:.2%}, which is under {least:.2%}.")
    return lines


def measure(score: Score) -> str:
    """Names the metric."""
    return "success rate" if score.metric == "success" else "return"


def number_style(scores: Sequence[Score]) -> str:
    """The format of the means. Those of a user's environment may be small."""
    if scores[0].metric == "success":
        return ".0%"
    largest = max(abs(score.mean.value) for score in scores)
    return ".2f" if scores[0].baseline is not None and largest < 50 else ".0f"


def columns(scores: Sequence[Score]) -> tuple[str, ...]:
    """The headings of `table`."""
    beside = ["Success"] * _success_beside(scores[0])
    return (*COLUMNS[:3], measure(scores[0]).capitalize(), *COLUMNS[4:], *beside)


def _success_beside(score: Score) -> bool:
    return score.metric != "success" and score.success is not None


def table(scores: Sequence[Score]) -> list[tuple[str, ...]]:
    """Returns a row of text under `columns` for each score."""
    rows: list[tuple[str, ...]] = []
    for score in scores:
        share = _cells(None if score is scores[0] else score.recovery, ".1%")
        names = score.suite, "with" if score.adapter else "without", score.scene
        beside = [f"{score.success:.0%}"] if _success_beside(score) else []
        rows.append((*names, *_cells(score.mean, number_style(scores)), *share, *beside))
    return rows


def sweep_table(sweeps: Sequence[SeveritySweep]) -> tuple[list[str], list[list[str]]]:
    """Returns the columns, and a row for each sweep with its share of the clean return."""
    severities = [f"{severity:g}" for severity in sweeps[0].severities[1:]]
    rows = [
        [
            sweep.operator,
            "with" if sweep.adapted else "without",
            _half(sweep),
            *(_cells(score.recovery, ".0%")[0] for score in sweep.scores[1:]),
        ]
        for sweep in sweeps
    ]
    return ["Operator", "Adapter", "Loses half at", *severities], rows


def _half(sweep: SeveritySweep) -> str:
    if sweep.scores[0].recovery is None:
        return ""
    return f"over {sweep.severities[-1]:g}" if sweep.half is None else f"{sweep.half:.2f}"


def _weakest(sweeps: Sequence[SeveritySweep]) -> list[str]:
    """Names the operator that halves the return soonest, without the adapter and with it."""
    lines = []
    for adapted, who in ((False, "The policy"), (True, "Behind the adapter, it")):
        side = [sweep for sweep in sweeps if sweep.adapted == adapted]
        if halved := [(sweep.half, sweep.operator) for sweep in side if sweep.half is not None]:
            severity, operator = min(halved)
            lines.append(f"{who} loses half its return soonest to {operator}, at {severity:.2f}.")
        elif side:
            lines.append(f"{who} keeps over half its return at every severity that was tried.")
    return lines


def _share(score: Score) -> str:
    return _cells(score.recovery, ".1%")[0]


def _cells(estimate: Estimate | None, style: str) -> tuple[str, str]:
    if estimate is None:
        return "", ""
    ends = [format(end, style) for end in estimate.interval or ()]
    return format(estimate.value, style), " to ".join(ends).replace("% to", " to")
