"""What breaks a policy: the faults of an evaluation ranked by damage, as tables and sentences."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from allweather.evaluation.breakdown import WINDOWS, Breakdown, Window, break_down
from allweather.evaluation.outcome import Evaluation
from allweather.evaluation.statistics import Score, SeveritySweep, summarise
from allweather.evaluation.steps import Steps, read_steps
from allweather.evaluation.verdict import format_interval, measure, number_style
from allweather.reporting.tables import MISSING, Entry, Table, grouped

# The flags of `harden` that mean the same to `evaluate`.
SHARED_FLAGS = {
    *("task", "policy", "backgrounds", "episodes", "seed", "size", "render", "video", "device"),
    *("batch", "metric", "vecnormalize", "env-kwargs", "max-steps", "masks", "cameras", "layout"),
    *("value-range", "preprocess", "stochastic", "trust", "shared-weather", "unseeded"),
    *("chunk", "instruction", "policy-timeout", "workers"),
}
_ARROW = " →\N{NO-BREAK SPACE}"


@dataclass(frozen=True)
class Ranking:
    """Some faults, the worst first.

    Attributes:
        finding: What the table shows, or why there is none.
        table: Its title says what its numbers are, and its caption how to read them.
        command: What runs each fault alone, if they were not.
        order: Their names, if they were run as suites.
    """

    finding: str
    table: Table | None = None
    command: str = ""
    order: Sequence[str] = ()


def rank_suites(result: Evaluation) -> Ranking | None:
    """Ranks the suites as they were run. Clean input is among them if there is an adapter."""
    clean, has_adapter = result.scores[0], bool(result.about["adapter"])
    sides = grouped(_own_scene(result.scores), lambda score: score.suite)
    ranked = sorted(sides.values(), key=lambda side: side[0].mean.value)
    if not (faults := [side[0] for side in ranked if side[0].suite != "clean"]):
        return None
    style = number_style(result.scores)
    rows: list[list[str | Entry]] = [
        [side[0].suite, *(_kept(score, style, is_clean=score is clean) for score in side)]
        for side in ranked
        if has_adapter or side[0] is not clean
    ]
    finding = ""
    if len(faults) > 1 and clean.recovery and faults[0].mean.value < faults[-1].mean.value:
        finding = f"Of the suites that were run, the policy did worst under {faults[0].suite}."
    caption = "Where intervals overlap, the order may be chance." if len(faults) > 1 else ""
    heads = ["Suite", *_heads(result)]
    table = Table.of(heads, rows, title=_kept_title(clean), caption=caption)
    return Ranking(finding, table, order=[fault.suite for fault in faults])


def rank_sweeps(sweeps: Sequence[SeveritySweep]) -> Table:
    """Each operator's share at each severity, the one that keeps least on average first."""
    by_operator = grouped(sweeps, lambda sweep: sweep.operator).values()
    rows = []
    for sides in sorted(by_operator, key=lambda s: fmean(one.mean.value for one in s[0].scores)):
        row: list[str | Entry] = [sides[0].operator, _ARROW.join(map(_half, sides))]
        for scores in zip(*(sweep.scores[1:] for sweep in sides), strict=True):
            shares = [score.recovery.value for score in scores if score.recovery]
            text = _ARROW.join(f"{share:z.0%}" for share in shares)
            row.append(Entry(text or MISSING, share=min(shares, default=None)))
        rows.append(row)
    severities = [f"At {severity:g}" for severity in sweeps[0].severities[1:]]
    return Table.of(["Operator", "Loses half at", *severities], rows)


def rank_within_suites(result: Evaluation) -> Iterator[Ranking]:
    """Ranks the faults of each suite that mixes several, unless all were also run alone."""
    folder, scores = result.report.parent, result.scores
    clean = [read_steps(folder, row) for row in scores[0].rows]
    for suite, singles in result.about["mixes"].items():
        if result.sweeps or set(singles) <= {score.suite for score in scores}:
            continue
        sides = [[read_steps(folder, row) for row in s.rows] for s in scores if s.suite == suite]
        logged = {
            number: (steps, [one for one in others if one])
            for number, (steps, *others) in enumerate(zip(clean, *sides, strict=True))
            if steps and all(others)
        }
        command = single_faults_command(result, singles)
        stays = [set(steps.faults) for _, runs in logged.values() for steps in runs]
        if not logged:
            finding = f"The episodes under {suite} were kept without their steps"
            yield Ranking(f"{finding}, so its faults cannot be ranked.", command=command)
        elif all(len(faults) == 1 for faults in stays):
            faults = {number: runs[0].faults[0] for number, (_, runs) in logged.items()}
            yield _by_episode(result, suite, faults, command)
        else:
            yield _by_step(result, suite, list(logged.values()), command)


def single_faults_command(result: Evaluation, singles: Sequence[str]) -> str:
    """Returns the run's own command for other suites, or else the argument to give in Python."""
    suites = list(dict.fromkeys([*result.design.suites, *singles]))
    if not result.about["command"].startswith("allweather "):
        return f"aw.evaluate(..., suites={suites})"
    _, name, *words = shlex.split(result.about["command"])
    if name not in ("evaluate", "harden"):
        return shlex.join(["allweather", "evaluate", "...", "--suites", *suites])
    kept, is_kept = [], True
    for word in words:
        if word.startswith("--"):
            flag = word[2:].partition("=")[0].replace("_", "-").removeprefix("no-")
            is_kept = flag in SHARED_FLAGS if name == "harden" else flag != "suites"
        if is_kept:
            kept.append(word)
    if name == "harden":
        kept += ["--adapter", result.about["adapter"]]
    return shlex.join(["allweather", "evaluate", *kept, "--suites", *suites])


def _by_episode(
    result: Evaluation, suite: str, faults: dict[int, frozenset[str]], command: str
) -> Ranking:
    """Where a fault lasts a whole episode, its episodes are a small evaluation of their own."""
    design, style = result.design, number_style(result.scores)
    always = frozenset.intersection(*faults.values())
    found = []
    for names, numbers in grouped(faults, faults.__getitem__).items():
        rows = [
            r for r in result.rows if r["episode"] in numbers and r["suite"] in ("clean", suite)
        ]
        scores = summarise(rows, design.metric, design.from_baseline)
        sides = [score for score in scores if score.suite == suite]
        share = sides[0].recovery.value if sides[0].recovery else np.inf
        cells = [_kept(score, style) if score.recovery else MISSING for score in sides]
        found.append(
            (share, [" + ".join(sorted(names - always or names)), str(len(numbers)), *cells])
        )
    if all(share == np.inf for share, _ in found):
        finding = f"The policy has nothing to lose in the episodes under {suite}."
        return Ranking(finding, command=command)
    found.sort(key=lambda pair: pair[0])
    table = Table.of(
        ["Fault", "Episodes", *_heads(result)],
        (row for _, row in found),
        title=_kept_title(result.scores[0]),
        caption="Each fault is held against the same episodes on clean input. Those differ from "
        "fault to fault, so with few episodes the order may be chance.",
    )
    return Ranking(f"Under {suite}, each episode has one fault throughout.", table, command)


def _by_step(
    result: Evaluation, suite: str, logged: Sequence[tuple[Steps, list[Steps]]], command: str
) -> Ranking:
    seen = {names for _, runs in logged for steps in runs for names in steps.faults}
    faults = sorted(frozenset.union(*seen) - frozenset.intersection(*seen))
    sides = [
        break_down([(runs[side], clean) for clean, runs in logged], faults)
        for side in range(len(logged[0][1]))
    ]
    clearest = [(side, side.clearest) for side in sides if side.clearest is not None]
    if not clearest:
        finding = (
            f"The rewards of these episodes do not tell the faults of {suite} apart, so they are "
            "not ranked. They may do equal damage or none, or the episodes may be too few for "
            "rewards that come rarely or late."
        )
        return Ranking(finding, command=command)
    leading, window = clearest[0]
    assert window is not None
    excess = leading.excess[window]
    order = np.lexsort((-leading.lost[window], excess <= leading.threshold))
    largest = np.nanmax([np.abs(side.lost[window]) for side in sides])
    rows = [[faults[i], *(_lost(side, window, i, largest) for side in sides)] for i in order]
    where = f"Under {suite}" if leading is sides[0] else f"Under {suite} behind the adapter"
    if worst := [faults[i] for i in order if excess[i] > leading.threshold]:
        finding = f"{where}, most reward is lost after frames with {_listed(worst)}."
    else:
        best = [faults[i] for i in order if excess[i] < -leading.threshold]
        finding = f"{where}, less reward is lost after frames with {_listed(best)} than the rest."
    caption = (
        f"These are means over the frames of {len(logged)} episodes, each held against its clean "
        "one at the same steps. The order of the faults that do not stand out may be chance. This "
        "shows which faults set off a loss of reward, not how much of its "
        f"{measure(result.scores[0])} the policy would keep under one alone: a fault lasts a few "
        "steps here, and its damage runs on into the next."
    )
    title = _lost_title(WINDOWS[window])
    table = Table.of(["Fault", *_heads(result)], rows, title=title, caption=caption)
    return Ranking(finding, table, command)


def _own_scene(scores: Sequence[Score]) -> list[Score]:
    """Leaves out the bare policy on the clean full scene, which is a second clean score."""
    first, *others = scores
    return [first, *(score for score in others if score.suite != "clean" or score.adapter)]


def _heads(result: Evaluation) -> list[str]:
    if result.about["adapter"]:
        return ["Without the adapter", "With the adapter"]
    return ["The bare policy"]


def _kept(score: Score, style: str, is_clean: bool = False) -> Entry:
    if score.recovery is None:
        return Entry(format(score.mean.value, style), format_interval(score.mean, style))
    interval = "" if is_clean else format_interval(score.recovery, ".0%") or "no interval"
    return Entry(f"{score.recovery.value:z.0%}", interval, score.recovery.value)


def _kept_title(clean: Score) -> str:
    if clean.recovery is None:
        return f"Mean {measure(clean)}, with its 95% interval"
    return f"Share of the clean {measure(clean)} that is kept, with its 95% interval"


def _lost(side: Breakdown, window: int, fault: int, largest: float) -> Entry:
    if np.isnan(lost := side.lost[window, fault]):
        return Entry(MISSING)
    text = f"{lost:z.{max(2 - int(np.floor(np.log10(largest))), 0)}f}"
    if side.excess[window, fault] > side.threshold:
        return Entry(text, "stands out", share=0)
    return Entry(text)


def _lost_title(window: Window) -> str:
    span = "the step" if window.steps == 1 else f"the {window.steps} steps"
    beyond = ", beyond what was already being lost" if window.rise else ""
    return f"Reward lost in {span} after a frame with the fault{beyond}"


def _half(sweep: SeveritySweep) -> str:
    if not sweep.scores[0].recovery:
        return MISSING
    return f"over {sweep.severities[-1]:g}" if sweep.half is None else f"{sweep.half:.2f}"


def _listed(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
