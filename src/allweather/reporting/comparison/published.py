"""The papers' figures, from `published.toml`, and tables that set ours beside them."""

import functools
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from allweather.reporting.comparison.lines import Line, Measure
from allweather.reporting.comparison.tables import decimals, entry, setting_text, span
from allweather.reporting.tables import MISSING, Entry, Section, Table, grouped

_PUBLISHED = Entry("published", row_class="published")


@dataclass(frozen=True)
class Printed:
    """A row of a paper's table. A value that is not printed is empty."""

    method: str
    values: Sequence[str]
    suite: str = ""
    measure: Measure = "return"
    mean: str = ""


@dataclass(frozen=True)
class Source:
    """A table or a figure of a paper.

    Attributes:
        tasks: The columns, unless there are `suites`.
        suites: Columns that each hold a mean over the tasks.
        methods: A pattern for the names of our methods that belong beside it.
        adapted: Whether only our lines with an adapter do.
        variants: `method` or `adapter`, for an ablation, which needs two of those from us.
    """

    name: str
    subject: str
    tasks: Sequence[str]
    rows: Sequence[Printed]
    note: str = ""
    suites: Sequence[str] = ()
    methods: str = ""
    adapted: bool = False
    variants: str = ""

    def values(self) -> Iterator[tuple[Printed, str, str, str]]:
        """Yields each value with its row, suite and task. A mean has no task."""
        for row in self.rows:
            places = [(s, "") for s in self.suites] or [(row.suite, t) for t in [*self.tasks, ""]]
            for place, text in zip(places, [*row.values, row.mean], strict=False):
                if text:
                    yield row, *place, text

    def ours(self, lines: Sequence[Line]) -> list[Line]:
        """Returns the lines that have something to set beside it."""
        suites = self.suites or {row.suite for row in self.rows}
        least = len(self.tasks) if self.suites else 1
        kept = [
            line
            for line in lines
            if line.suite in suites
            and len(line.among(self.tasks)) >= least
            and re.search(self.methods, line.method, re.IGNORECASE)
            and (line.adapter or not self.adapted)
        ]
        if self.suites:  # vdcs is there to compare the others with, and has its own tables
            names = {line.name for line in kept if line.suite != "vdcs"}
            kept = [line for line in kept if line.name in names]
        if self.variants and len({getattr(line, self.variants) for line in kept} - {""}) < 2:
            return []
        # A clean score alone says nothing about a table on corruption.
        return kept if len(suites) == 1 or any(line.suite != "clean" for line in kept) else []


@dataclass(frozen=True)
class Paper:
    """A paper, with the ways in which our protocol differs from theirs."""

    title: str
    authors: str
    differences: Sequence[str]
    tables: Sequence[Source]


@functools.cache
def data() -> dict[str, Any]:
    text = resources.files(__package__).joinpath("published.toml").read_text(encoding="utf-8")
    return tomllib.loads(text)


def papers() -> list[Paper]:
    """Returns the adapter's paper and the belief model's."""

    def source(rows: list[dict[str, Any]], suite: str = "", **rest: Any) -> Source:
        return Source(rows=[Printed(**{"suite": suite, **row}) for row in rows], **rest)

    return [
        Paper(**{**paper, "tables": [source(**table) for table in paper["tables"]]})
        for paper in data()["papers"]
    ]


def published_sections(lines: Sequence[Line]) -> list[Section]:
    """Returns a section for each paper with a table that the lines have something for."""
    sections = []
    for paper in papers():
        tables = [_table(paper, source, lines) for source in paper.tables if source.ours(lines)]
        if tables:
            cited = f"Published rows are from “{paper.title}”, and were not measured here."
            sections.append(Section(f"Beside {paper.authors}", [cited, *paper.differences], tables))
    return sections


def _table(paper: Paper, source: Source, lines: Sequence[Line]) -> Table:
    ours, tasks = source.ours(lines), source.tasks
    blocks = grouped(source.rows, lambda row: (row.suite, row.measure))
    averaged = any(row.mean for row in source.rows)
    groups = []
    for (suite, measure), printed in blocks.items():
        block = Entry(suite, measure) if suite else Entry(measure)
        if source.suites:
            measured = _over_suites(source, ours, lines, measure)
        else:
            measured = _over_tasks(source, [o for o in ours if o.suite == suite], lines, measure)
        rows = [[block, Entry("ours"), *cells] for cells in measured]
        for row in printed:
            texts = [*row.values, row.mean] if averaged else row.values
            parts = (text.partition(" ± ") for text in texts)
            cells = [Entry(mean or MISSING, (sign + std).strip()) for mean, sign, std in parts]
            rows.append([block, _PUBLISHED, Entry(row.method), *cells])
        groups.append(rows)
    caption = "Under ours stands the 95% interval."
    if any("±" in text for *_, text in source.values()):
        caption += " Under a published figure stands its standard deviation."
    if source.suites:
        caption += f" Each is a mean over {', '.join(tasks)}."
    first = "Measure" if source.suites else "Suite"
    return Table(
        f"{source.name} of {paper.authors}: {source.subject}",
        f"{caption} {source.note}".strip(),
        [first, "Source", "Method", *(source.suites or tasks), *(["Mean"] if averaged else [])],
        3,
        groups,
    )


def _over_tasks(
    source: Source, ours: Sequence[Line], lines: Sequence[Line], measure: Measure
) -> Iterator[list[Entry]]:
    tasks = source.tasks
    for line in ours:
        counts = f"{span(line.seeds(tasks))} × {span(line.episodes(tasks))} episodes"
        name = Entry(line.name, f"{setting_text(line, lines)}, {counts}")
        digits, count = decimals(ours), len(line.among(tasks))
        cells = [entry(line.estimate(measure, [task]), measure, digits) for task in tasks]
        if any(row.mean for row in source.rows):
            mean = entry(line.estimate(measure, tasks), measure, digits)
            lacking = Entry(MISSING, f"{count} of {len(tasks)} tasks")
            cells.append(mean if count == len(tasks) else lacking)
        yield [name, *cells]


def _over_suites(
    source: Source, ours: Sequence[Line], lines: Sequence[Line], measure: Measure
) -> Iterator[list[Entry]]:
    alike = grouped(ours, lambda o: (o.name, o.setting._replace(suite="", backgrounds="")))
    for group in alike.values():
        # Where a suite has several definitions or backgrounds, each line has a row to itself.
        distinct = len({line.suite for line in group}) == len(group)
        for row in [group] if distinct else [[line] for line in group]:
            cells = {o.suite: entry(o.estimate(measure, source.tasks), measure) for o in row}
            name = Entry(row[0].name, max((setting_text(o, lines) for o in row), key=len))
            yield [name, *(cells.get(suite, Entry(MISSING)) for suite in source.suites)]
