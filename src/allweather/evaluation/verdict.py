"""Scores as sentences and as a table, for the terminal and the report alike."""

from collections.abc import Sequence

from allweather.evaluation.statistics import Estimate, Score

COLUMNS = ("Suite", "Adapter", "Scene", "Return", "95% interval", "Of clean", "95% interval")
HARM_BELOW = 0.97
FEW_EPISODES = 10


def verdict(scores: Sequence[Score]) -> list[str]:
    """Says what each suite costs, what the adapter wins back, and what it does to clean input."""
    bare = {score.suite: score for score in scores if score.adapter is None}
    adapted = {score.suite: score for score in scores if score.adapter is not None}
    clean = bare.pop("clean")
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
        is_baseline = score.suite == "clean" and score.adapter is None
        share = _cells(None if is_baseline else score.recovery, ".1%")
        names = score.suite, "with" if score.adapter else "without", score.scene
        rows.append((*names, *_cells(score.mean, ".0f"), *share))
    return rows


def _share(score: Score) -> str:
    return _cells(score.recovery, ".1%")[0]


def _cells(estimate: Estimate | None, style: str) -> tuple[str, str]:
    if estimate is None:
        return "", ""
    ends = [format(end, style) for end in estimate.interval or ()]
    return format(estimate.value, style), " to ".join(ends).replace("% to", " to")
