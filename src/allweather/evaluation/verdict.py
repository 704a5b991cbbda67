"""Scores as sentences, for the terminal and the report alike."""

from collections.abc import Sequence

from allweather.evaluation.statistics import Score, SeveritySweep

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


def measure(score: Score) -> str:
    return "success rate" if score.metric == "success" else "return"


def number_style(scores: Sequence[Score]) -> str:
    """The format of the means. Those of a user's environment may be small."""
    if scores[0].metric == "success":
        return ".0%"
    largest = max(abs(score.mean.value) for score in scores)
    return ".2f" if scores[0].baseline is not None and largest < 50 else ".0f"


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
    return f"{score.recovery.value:.1%}" if score.recovery else ""
