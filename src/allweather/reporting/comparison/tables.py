"""The tables of our runs."""

from collections.abc import Collection, Iterator, Sequence

from allweather.envs.registry import NORMALISED_FAMILIES
from allweather.evaluation.decision import MARGIN
from allweather.evaluation.intervals import Estimate
from allweather.evaluation.verdict import format_estimate
from allweather.reporting.comparison.lines import MEASURES, Line, Measure, Run, Statistic
from allweather.reporting.tables import MISSING, Entry, Section, Table, grouped

STAR = "* Tasks are missing, so this does not compare with a figure over all of them."
TASKS_PER_TABLE = 10


def entry(estimate: Estimate | None, measure: Measure, digits: int = 0) -> Entry:
    """Writes a value with its interval. `digits` are a return's decimals.

    >>> entry(Estimate(0.9534, (0.94, 0.9612)), "recovery")[:3]
    ('95.3%', '94.0 to 96.1', 0.9534)
    """
    if estimate is None:
        return Entry(MISSING)
    scale, unit = (1, "") if measure == "return" else (100, "%")
    style = f"z.{digits if measure == 'return' else int(measure == 'recovery')}f"
    value, *ends = (
        format(scale * number, style).replace("-", "−")
        for number in (estimate.value, *(estimate.interval or ()))
    )
    return Entry(value + unit, " to ".join(ends), estimate.value if measure == "recovery" else None)


def pooled(
    line: Line, measure: Measure, tasks: Sequence[str], statistic: Statistic, digits: int = 0
) -> Entry:
    """Writes a value over those of the tasks that a line has, with a star if it lacks any."""
    present = line.among(tasks)
    cell = entry(line.estimate(measure, present, statistic), measure, digits)
    if len(present) < len(tasks) and cell.text != MISSING:
        return cell._replace(text=f"{cell.text}*")
    return cell


def span(counts: Collection[int]) -> str:
    """Writes counts as one number, or as their range."""
    low, high = min(counts), max(counts)
    return f"{low}" if low == high else f"{low} to {high}"


def tasks_of(lines: Sequence[Line]) -> list[str]:
    return sorted({task for line in lines for task in line.runs})


def decimals(lines: Sequence[Line]) -> int:
    """How many a return needs. Those of a user's environment may be small."""
    largest = max(abs(run.samples["return"].sample.values).max() for run in _runs(lines))
    if largest >= 100 or lines[0].family in NORMALISED_FAMILIES:
        return 0
    return 1 if largest >= 10 else 2


def setting_text(line: Line, lines: Sequence[Line]) -> str:
    """Names the scene, the backgrounds, and all else that sets a line apart from the others."""
    kin = [other for other in lines if other.family == line.family]
    same_suite = [other for other in kin if other.suite == line.suite]
    rivals = {
        "suite": [o for o in same_suite if o.setting.backgrounds == line.setting.backgrounds],
        "output": [o for o in kin if (o.method, o.adapter) == (line.method, line.adapter)],
    }
    return ", ".join(
        words
        for name, words in line.setting._asdict().items()
        if words
        and (
            name in ("scene", "backgrounds")
            or any(getattr(other.setting, name) != words for other in rivals.get(name, kin))
        )
    )


def _labels(line: Line, lines: Sequence[Line]) -> list[Entry]:
    method = Entry(line.method, setting_text(line, lines))
    return [Entry(line.suite), method, Entry(line.adapter or "none")]


def _runs(lines: Sequence[Line]) -> list[Run]:
    return [run for line in lines for runs in line.runs.values() for run in runs]


def _has(lines: Sequence[Line], measure: Measure) -> bool:
    return any(line.episodes(line.runs, measure) for line in lines)


def _measures(lines: Sequence[Line]) -> dict[Measure, str]:
    """Names those that the lines have. Success at any step stands apart only where it differs."""
    names = {measure: str(measure) for measure in MEASURES if _has(lines, measure)}
    both = [run.samples for run in _runs(lines) if "success_once" in run.samples]
    if any(s["success_once"].sample.mean != s["success"].sample.mean for s in both):
        return names | {"success": "success at the end", "success_once": "success at any step"}
    return {measure: name for measure, name in names.items() if measure != "success_once"}


def our_sections(lines: Sequence[Line]) -> list[Section]:
    """Returns a section for each family of tasks."""
    sections = []
    for name, members in grouped(lines, lambda line: line.family).items():
        tasks, tables = tasks_of(members), [_summary(members)]
        for first in range(0, len(tasks) if len(tasks) > 1 else 0, TASKS_PER_TABLE):
            tables += _by_task(members, tasks[first : first + TASKS_PER_TABLE])
        title = f"{name}: {tasks[0]}" if [name] != tasks and len(tasks) == 1 else name
        sections.append(Section(title, list(_notes(members)), tables))
    return sections


def _notes(lines: Sequence[Line]) -> Iterator[str]:
    for line in lines:
        if line.suite == "clean" and line.adapter:
            shares = {task: line.estimate("recovery", [task]) for task in line.runs}
            if hurt := [(t, s) for t, s in shares.items() if s and s.value < 1 - MARGIN]:
                kept = ", ".join(f"{format_estimate(share)} on {task}" for task, share in hurt)
                is_shown = any(share.interval and share.interval[1] < 1 for _, share in hurt)
                worse = "is worse" if is_shown else "may be worse"
                yield f"Clean input {worse} behind {line.adapter}: {line.method} keeps {kept}."
    if lines[0].family not in NORMALISED_FAMILIES and _has(lines, "recovery"):
        if any(run.floored for run in _runs(lines)):
            yield "Recovery counts from a random policy's return on the same episodes."
        if not all(run.floored for run in _runs(lines)):
            yield "Where no random policy was scored, recovery counts from a return of 0."


def _summary(lines: Sequence[Line]) -> Table:
    tasks, digits = tasks_of(lines), decimals(lines)
    trimmed = any(sum(line.seeds(tasks)) >= 4 for line in lines)
    columns: list[tuple[Measure, Statistic]] = []
    names = _measures(lines)
    for measure in names:
        columns.append((measure, "mean"))
        if trimmed and measure in ("return", "recovery"):
            columns.append((measure, "iqm"))

    def row(line: Line) -> list[Entry]:
        held = line.among(tasks)
        values = [pooled(line, m, tasks, statistic, digits) for m, statistic in columns]
        counts = [f"{len(held)} of {len(tasks)}", span(line.seeds(held)), span(line.episodes(held))]
        return [*_labels(line, lines), *map(Entry, counts[len(tasks) == 1 :]), *values]

    caption = "Seeds are training runs on a task, and episodes are those of one run."
    if trimmed:
        caption += " IQM is the mean of the middle half of all runs."
    if any(len(line.runs) < len(tasks) for line in lines):
        caption += f" {STAR}"
    counted = ["Tasks", "Seeds", "Episodes"][len(tasks) == 1 :]
    named = [names[m].capitalize() + (", IQM" if kind == "iqm" else "") for m, kind in columns]
    return Table(
        f"Means over {len(tasks)} tasks" if len(tasks) > 1 else f"Means on {tasks[0]}",
        caption,
        ["Suite", "Method", "Adapter", *counted, *named],
        3,
        [[row(line) for line in group] for group in grouped(lines, lambda o: o.suite).values()],
    )


def _by_task(lines: Sequence[Line], tasks: Sequence[str]) -> Iterator[Table]:
    digits, names = decimals(lines), _measures(lines)
    shown: list[list[Measure]] = [[m for m in names if m != "recovery"], ["recovery"]]
    for measures in shown:
        kept = [line for line in lines if line.episodes(tasks, measures[0])]
        columns = [(task, measure) for task in tasks for measure in measures]
        groups = [
            [
                _labels(line, lines) + [entry(line.estimate(m, [t]), m, digits) for t, m in columns]
                for line in group
            ]
            for group in grouped(kept, lambda line: line.suite).values()
        ]
        heads = [f"{task}, {names[m]}" if len(measures) > 1 else task for task, m in columns]
        if groups:
            title = f"{' and '.join(measures[:2]).capitalize()} by task"
            yield Table(title, "", ["Suite", "Method", "Adapter", *heads], 3, groups)
