"""Tables as Markdown, LaTeX and CSV, in which users' names stay text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence

from allweather.reporting.comparison.lines import MEASURES, Line, Statistic
from allweather.reporting.comparison.published import papers
from allweather.reporting.comparison.tables import setting_text, tasks_of
from allweather.reporting.tables import Entry, Section, Table

MARK = "allweather report"
LEGEND = (
    "With each of our figures stands its 95% interval. Recovery is the mean return over "
    "the same policy's clean return without an adapter, on the same episodes. A dash is a figure "
    "that was not measured, or that is undefined."
)
# Each file starts so, which tells it from another program's.
FIRST_LINES = {
    "tables.md": f"<!-- Written by {MARK}. -->",
    "tables.tex": f"% Written by {MARK}.",
    "paper.tex": f"% Written by {MARK}. It needs the packages booktabs and graphicx.",
    "tables.csv": "family,task,suite,method,adapter,setting,measure,statistic,value,low,high,"
    "tasks,of_tasks,runs,episodes",
    "published.csv": "paper,table,task,suite,method,measure,published_value,published_deviation",
}

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {letter: f"{{{letter}}}" for letter in "[]*"}  # these would be read as options of \\
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {'"': r"\textquotedbl{}", "−": "$-$", "–": "--", "±": r"$\pm$", "×": r"$\times$"}
)
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[a4paper,landscape,margin=12mm,includefoot]{geometry}
\usepackage{array,longtable}
\setlength{\tabcolsep}{3pt}
\setlength{\extrarowheight}{4pt}
\setlength{\parskip}{3pt}
\setlength{\parindent}{0pt}
\setlength{\LTcapwidth}{\textwidth}
\setlength{\LTleft}{0pt}"""


def markdown_text(text: str) -> str:
    r"""Escapes what Markdown would act on.

    >>> print(markdown_text("<b>|_motion_blur"))
    \<b\>\|\_motion_blur
    """
    escaped = _MARKDOWN.sub(lambda match: "\\" + match[0], text)
    return re.sub(r"^(\d*)([-+.)]) ", r"\1\\\2 ", escaped)  # not the start of a list


def markdown_table(table: Table) -> str:
    """Returns the grid alone."""

    def cell(entry: Entry) -> str:
        return markdown_text(f"{entry.text} ({entry.note})" if entry.note else entry.text)

    rule = ["---" if place < table.labels else "--:" for place in range(len(table.heads))]
    rows = [list(map(cell, row)) for row in table.rows]
    heads = list(map(markdown_text, table.heads))
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, rule, *rows])


def markdown(sections: Sequence[Section]) -> str:
    parts = [FIRST_LINES["tables.md"], LEGEND]
    for section in sections:
        notes = "\n".join(f"- {markdown_text(note)}" for note in section.notes)
        parts += [f"## {markdown_text(section.title)}", notes]
        for table in section.tables:
            parts += [f"### {markdown_text(table.title)}", markdown_table(table)]
            parts.append(markdown_text(table.caption))
    return "\n\n".join(filter(None, parts)) + "\n"


def latex_text(text: str) -> str:
    r"""Escapes what LaTeX would act on.

    >>> print(latex_text(r"\input{a_b} --c"))
    \textbackslash{}input\{a\_b\} -{}-c
    """
    return "-{}".join(part.translate(_LATEX) for part in re.split("-(?=-)", text))


def latex(sections: Sequence[Section]) -> str:
    """Returns a document that pdfLaTeX compiles, whose tables need `array` and `longtable`."""
    parts = [latex_text(LEGEND)]
    for section in sections:
        parts.append(rf"\section*{{{latex_text(section.title)}}}")
        parts += [*map(latex_text, section.notes), *map(_latex_table, section.tables)]
    body = "\n\n".join(parts)
    # pdfLaTeX stops at a letter that it has no glyph for, so it is told to print the code point.
    fallbacks = [
        rf"\ifdefined\DeclareUnicodeCharacter\ifcsname u8:\detokenize{{{letter}}}\endcsname\else"
        rf"\DeclareUnicodeCharacter{{{ord(letter):04X}}}{{(U+{ord(letter):04X})}}\fi\fi"
        for letter in sorted(set(body))
        if not letter.isascii()
    ]
    start = [FIRST_LINES["tables.tex"], _PREAMBLE, *fallbacks, r"\begin{document}"]
    return "\n".join([*start, body, r"\end{document}", ""])


def _latex_table(table: Table) -> str:
    def row(entries: Iterable[Entry]) -> str:
        cells = [
            latex_text(e.text) + (rf"\par{{\tiny {latex_text(e.note)}}}" if e.note else "")
            for e in entries
        ]
        return " & ".join(cells) + r" \\"

    widths = [45 if head == "Method" else 22 for head in table.heads[: table.labels]]
    numbers = len(table.heads) - table.labels
    each = min((270 - sum(widths)) // max(numbers, 1) - 3, 24)
    columns = [rf">{{\raggedright\arraybackslash}}p{{{width}mm}}" for width in widths]
    columns.append(rf"*{{{numbers}}}{{>{{\centering\arraybackslash}}p{{{each}mm}}}}")
    caption = latex_text(f"{table.title}. {table.caption}".strip())
    heads = [r"\hline", row(map(Entry, table.heads)), r"\hline"]
    lines = [rf"{{\footnotesize\begin{{longtable}}{{{''.join(columns)}}}"]
    lines += [rf"\caption{{{caption}}} \\", *heads, r"\endfirsthead", *heads, r"\endhead"]
    for group in table.groups:
        lines += [*map(row, group), r"\hline"]
    return "\n".join([*lines, r"\end{longtable}}"])


def _csv(name: str, rows: Iterable[Sequence[object]]) -> str:
    """A spreadsheet takes text that starts with = + - or @ for a formula, unless ' comes first."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(FIRST_LINES[name].split(","))
    for row in rows:
        writer.writerow(
            re.sub(r"(^|;\s*)(?=[=+\-@])", r"\1'", c) if isinstance(c, str) else c for c in row
        )
    return text.getvalue()


def our_csv(lines: Sequence[Line]) -> str:
    """Returns a row for each of our figures, unrounded. One over several tasks has no `task`."""
    rows = []
    for line in lines:
        everyone = tasks_of([other for other in lines if other.family == line.family])
        names = [line.suite, line.method, line.adapter, setting_text(line, lines)]
        scopes: list[tuple[str, list[str], Statistic]] = [(t, [t], "mean") for t in line.runs]
        if len(everyone) > 1:
            scopes += [("", list(line.runs), "mean"), ("", list(line.runs), "iqm")]
        else:
            scopes.append((everyone[0], everyone, "iqm"))
        for (task, tasks, statistic), measure in itertools.product(scopes, MEASURES):
            if found := line.estimate(measure, tasks, statistic):
                episodes = line.episodes(tasks, measure)
                values = [measure, statistic, found.value, *(found.interval or (None, None))]
                counts = [len(tasks), 1 if task else len(everyone), len(episodes), sum(episodes)]
                rows.append([line.family, task, *names, *values, *counts])
    return _csv("tables.csv", rows)


def published_csv(lines: Sequence[Line]) -> str:
    """Returns a row for each figure of the published tables that stand beside the lines."""
    rows = []
    for paper in papers():
        for source in (source for source in paper.tables if source.ours(lines)):
            for row, suite, task, text in source.values():
                value, _, deviation = text.replace("−", "-").partition(" ± ")
                measure = "change of return" if value[0] in "+-" else row.measure
                number: object = value
                if re.fullmatch(r"[-+]?[\d.]+%", value):  # a share, as in our own rows
                    number = round(float(value[:-1]) / 100, 6)
                place = [paper.title, source.name, task, suite, row.method]
                rows.append([*place, measure, number, deviation])
    return _csv("published.csv", rows) if rows else ""
