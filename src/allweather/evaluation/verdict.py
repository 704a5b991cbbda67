"""Scores as sentences and as a table, for the terminal and the report alike."""

from collections.abc import Sequence

from allweather.evaluation.statistics import Estimate, Score
from allweather.evaluation.sweeps import Sweep

COLUMNS = ("Suite", "Adapter", "Scene", "Return", "95% interval", "Of clean", "95% interval")
HARM_BELOW = 0.97
FEW_EPISODES = 10


def verdict(scores: Sequence[Score], sweeps: Sequence[Sweep] = ()) -> list[str]:
    """Says what each suite costs, what the adapter wins back, and what it does to clean input."""
    clean, *others = scores
    bare = {score.suite: score for score in others if score.adapter is None}
    adapted = {score.suite: score for score in scores if score.adapter is not None}
    full_scene = bare.pop("clean", None)
    if clean.recovery is None:
        return [
            f"The policy earns {clean.mean.value:.0f} on clean input, so it has nothing to lose."
        ]
    lines = []
    for suite, score in bare.items():
        line = f"Under {suite} the policy keeps {_share(score)} of its clean return"
        if suite in adapted:
            line += f"; behind the adapter, {_share(adapted[suite])}"
        lines.append(line + ".")
    if not bare:
        lines.append(f"The policy earns {clean.mean.value:.0f} on clean input.")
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


def table(scores: Sequence[Score]) -> list[tuple[str, ...]]:
    """Returns a row of text under `COLUMNS` for each score."""
    rows: list[tuple[str, ...]] = []
    for score in scores:
        share = _cells(None if score is scores[0] else score.recovery, ".1%")
        names = score.suite, "with" if score.adapter else "without", score.scene
        rows.append((*names, *_cells(score.mean, ".0f"), *share))
    return rows


def sweep_table(sweeps: Sequence[Sweep]) -> tuple[list[str], list[list[str]]]:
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


def _half(sweep: Sweep) -> str:
    if sweep.scores[0].recovery is None:
        return ""
    return f"over {sweep.severities[-1]:g}" if sweep.half is None else f"{sweep.half:.2f}"


def _weakest(sweeps: Sequence[Sweep]) -> list[str]:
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
