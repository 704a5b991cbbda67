"""Methods side by side: the booktabs tables of a paper, and the probability of improvement."""

import itertools
import re
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from allweather.core.errors import InputError, unknown
from allweather.evaluation.improvement import probability_of_improvement
from allweather.reporting.comparison.formats import FIRST_LINES, latex_text
from allweather.reporting.comparison.lines import Line
from allweather.reporting.comparison.tables import decimals, setting_text, span, tasks_of
from allweather.reporting.tables import Entry, Section, Table, grouped

_LAST_LATIN = 0xFF


def run_means(line: Line, task: str) -> list[float]:
    return [run.samples["return"].sample.mean for run in line.runs[task]]


def _by_suite(lines: Sequence[Line]) -> dict[tuple[str, str], dict[str, Line]]:
    """The lines of each family and suite, by names that tell them apart."""
    named = {}
    for key, members in grouped(lines, lambda line: (line.family, line.suite)).items():
        names = [line.name for line in members]
        named[key] = {
            name if names.count(name) == 1 else f"{name} ({setting_text(line, lines)})": line
            for name, line in zip(names, members, strict=True)
        }
    return named


def paper_tables(lines: Sequence[Line]) -> str:
    """Returns a LaTeX fragment: for each suite a table of tasks, with methods as columns."""
    tables = [_paper_table(*key, columns) for key, columns in _by_suite(lines).items()]
    return "\n\n".join([FIRST_LINES["paper.tex"], *tables]) + "\n"


def _paper_table(family: str, suite: str, columns: dict[str, Line]) -> str:
    lines = list(columns.values())
    tasks, digits = tasks_of(lines), decimals(lines)
    seeds = [count for line in lines for count in line.seeds(tasks)]
    episodes = [count for line in lines for count in line.episodes(tasks)]
    # One table has one kind of deviation.
    over_seeds = max(seeds) > 1

    def scores(line: Line, task: str) -> list[float]:
        if task not in line.runs:
            return []
        if over_seeds:
            return run_means(line, task)
        return line.runs[task][0].samples["return"].sample.values.tolist()

    rows = [_row(task, [scores(line, task) for line in lines], digits) for task in tasks]
    if len(tasks) > 1:
        means = [
            [fmean(fmean(scores(line, task)) for task in tasks)] if {*tasks} <= {*line.runs} else []
            for line in lines
        ]
        rows += [r"\midrule", _row("Mean", means, digits)]
    caption = (
        f"Return under {suite} on {family}: mean ± standard deviation over "
        f"{'training seeds' if over_seeds else 'episodes'}. Seeds: {span(seeds)}; "
        f"episodes of each: {span(episodes)}. The best of a row is bold."
    )
    stacked = (re.sub(r" (?=[+(])|(?<=,) (?=\w)", r"\\\\", _text(name)) for name in columns)
    heads = [rf"\shortstack{{{name}}}" for name in stacked]
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_text(caption)}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * len(lines)}}}",
            r"\toprule",
            " & ".join(["Task", *heads]) + r" \\",
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def _row(name: str, columns: Sequence[Sequence[float]], digits: int) -> str:
    """What ties with the best once rounded is bold too."""
    means = [round(fmean(scores), digits) if scores else None for scores in columns]
    best = max((mean for mean in means if mean is not None), default=None)
    cells = [_text(name)]
    for scores, mean in zip(columns, means, strict=True):
        if mean is None:
            cells.append("--")
            continue
        number = f"{mean:z.{digits}f}"
        number = rf"\mathbf{{{number}}}" if mean == best and len(columns) > 1 else number
        deviation = rf" \pm {stdev(scores):.{digits}f}" if len(scores) > 1 else ""
        cells.append(f"${number}{deviation}$")
    return " & ".join(cells) + r" \\"


def _text(text: str) -> str:
    """A fragment has no preamble in which to declare other letters, so they become code points."""
    return "".join(
        letter if ord(letter) <= _LAST_LATIN else f"(U+{ord(letter):04X})"
        for letter in latex_text(text)
    )


def improvement_sections(lines: Sequence[Line], pair: Sequence[str] = ()) -> list[Section]:
    """Compares the named pair under each suite, or else each suite's leader with every other."""
    suites = _by_suite(lines)
    names = sorted({name for columns in suites.values() for name in columns})
    for name in pair:
        if name not in names:
            raise unknown("method", name, names)
    groups = [list(_comparisons(suite, columns, pair)) for (_, suite), columns in suites.items()]
    if not any(groups):
        if pair:
            raise InputError(f"{pair[0]} and {pair[1]} share no task under any suite.")
        return []
    caption = (
        "The chance that a training run of the first earns more than one of the second, on a task "
        "that both have. The interval is from the runs alone, so with few seeds it is wide."
    )
    if not pair:
        caption += " The first is each suite's leader in these same results, which flatters it."
    heads = ["Suite", "First", "Second", "Tasks", "Seeds", "Probability"]
    table = Table("Pairs of methods", caption, heads, 3, list(filter(None, groups)))
    return [Section("Probability of improvement", [], [table])]


def _comparisons(
    suite: str, columns: dict[str, Line], pair: Sequence[str]
) -> Iterator[list[Entry]]:
    def standing(name: str) -> tuple[int, float]:
        line = columns[name]
        return len(line.runs), fmean(fmean(run_means(line, task)) for task in line.runs)

    leader, *others = pair or sorted(columns, key=standing, reverse=True)
    for names in itertools.product([leader], others):
        if not {*names} <= {*columns}:
            continue
        first, second = (columns[name] for name in names)
        if not (tasks := first.among(second.runs)):
            continue
        found = probability_of_improvement(
            *([run_means(line, task) for task in tasks] for line in (first, second))
        )
        seeds = f"{span(first.seeds(tasks))} and {span(second.seeds(tasks))}"
        interval = " to ".join(f"{end:.2f}" for end in found.interval or ())
        cells = [suite, *names, str(len(tasks)), seeds]
        yield [*map(Entry, cells), Entry(f"{found.value:.2f}", interval)]
