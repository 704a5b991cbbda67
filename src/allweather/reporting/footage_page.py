"""The stored scores of footage as a verdict, a table and `report.html`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core.files import check_format, read_json, read_rows
from allweather.core.runs import REPORT
from allweather.evaluation.footage import FORMAT, MAX_PSNR, METRICS, PAGE, SCORES, example_path
from allweather.reporting.pages import embed, write_page
from allweather.reporting.shift_ranking import has_shifts, shift_table, shift_verdict
from allweather.reporting.tables import Entry, Table, grouped

OUTPUTS = (SCORES, PAGE, REPORT)
COLUMNS = ("Corruption", "PSNR", "SSIM", "Moving PSNR", "Gain", "Moving SSIM", "Flicker")
HARMLESS_PSNR = 40.0
NOTABLE_DB = 0.1

Row = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class FootageScores:
    """What an adapter made of some footage.

    Attributes:
        rows: Those of `scores.jsonl`: clean frames first, then each operator.
        verdict: The result in a few sentences.
        report: The path of `report.html`.
    """

    rows: list[dict[str, Any]]
    verdict: list[str]
    report: Path

    @classmethod
    def read(cls, folder: Path) -> "FootageScores":
        """Reads the scores in a folder from `score`, or from `fit` on videos."""
        rows = read_rows(folder / SCORES)
        check_format(folder / SCORES, rows[0].get("format") if rows else None, FORMAT)
        return cls(
            rows, shift_verdict(rows) if has_shifts(rows) else verdict(rows), folder / REPORT
        )

    def table(self) -> Table:
        """Returns the ranking of faults if a policy was scored, or else `picture_table`."""
        return shift_table(self.rows) if has_shifts(self.rows) else self.picture_table()

    def picture_table(self) -> Table:
        """Returns each suite's operators and their mean, then clean frames."""
        lines: list[list[str | Entry]] = []
        for members, mean in _by_suite(self.rows):
            lines += map(_cells, members)
            if len(members) > 1:
                lines.append(_cells(mean, "mean"))
        return Table.of(COLUMNS, [*lines, _cells(self.rows[0])])


def write_footage_page(folder: Path) -> FootageScores:
    """Makes `report.html` from what `write_scores` stored in the folder."""
    result, page = FootageScores.read(folder), read_json(folder / PAGE)
    rows = result.rows
    check_format(folder / PAGE, page.get("format"), FORMAT)
    examples = [(row["corruption"], embed(example_path(folder, i))) for i, row in enumerate(rows)]
    write_page(
        folder,
        "footage.html.jinja",
        page=page,
        **vars(result),
        ranking=result.table() if has_shifts(rows) else None,
        table=result.picture_table() if rows[0]["with"] else None,
        examples=[*examples[1:], examples[0]],  # clean frames come last, as in the table
    )
    return result


def _by_suite(rows: Sequence[Row]) -> Iterator[tuple[list[Row], Row]]:
    """Yields the rows of each suite but clean, and a row with the mean of their scores."""

    def mean(values: list[Any]) -> float | None:
        return None if None in values else float(np.mean(values))

    for suite, members in grouped(rows[1:], lambda row: row["suite"]).items():
        sides = {
            side: {name: mean([row[side][name] for row in members]) for name in METRICS}
            for side in ("without", "with")
        }
        yield members, {"suite": suite, "corruption": f"{suite}, mean", **sides}


def gain(row: Row, name: str = "moving_psnr") -> float | None:
    """Returns how much the adapter raises a score."""
    return None if row["with"][name] is None else row["with"][name] - row["without"][name]


def verdict(rows: Sequence[Row]) -> list[str]:
    """Says what the adapter gains, what it makes worse, and what it does to clean frames."""
    moves = rows[0]["with"]["moving_psnr"] is not None
    name, lines = "moving_psnr" if moves else "psnr", []
    for _, row in _by_suite(rows):
        change = f"{_change(row, 'psnr')} over the whole frame"
        if moves:
            first = _change(row, name)
            change = f"{first} on moving pixels, and {change.removeprefix(first.split()[0] + ' ')}"
        lines.append(f"Under {row['suite']} the adapter {change}.")
    if not moves:
        lines.append("Nothing moves in this footage, so a memorised scene would score as well.")
    if worse := [row["corruption"] for row in rows[1:] if (gain(row, name) or 0) < -NOTABLE_DB]:
        lines.append(f"It makes frames worse under {', '.join(dict.fromkeys(worse))}.")
    clean = rows[0]["with"]
    psnr = f"{clean['psnr']:.1f} dB"
    psnr += f" ({clean['moving_psnr']:.1f} dB on moving pixels)" if moves else ""
    lowest = min(clean["psnr"], clean[name])
    if lowest >= MAX_PSNR:
        return [*lines, "It leaves clean frames as they are."]
    harm = "damages clean frames" if lowest < HARMLESS_PSNR else "changes clean frames slightly"
    ssim = f"an SSIM of {clean['ssim']:.3f}"
    return [*lines, f"It {harm}: they go in exact and come out at {psnr}, with {ssim}."]


def _change(row: Row, name: str) -> str:
    decibels = round(gain(row, name) or 0, 1)
    before, after = (_psnr(row[side][name]) for side in ("without", "with"))
    return f"{'loses' if decibels < 0 else 'gains'} {abs(decibels):.1f} dB ({before} to {after})"


def _psnr(value: float) -> str:
    return "exact" if value >= MAX_PSNR else f"{value:.1f}"


def _cells(row: Row, row_class: str = "") -> list[str | Entry]:
    def pair(name: str, digits: int) -> str:
        values = row["without"][name], row["with"][name]
        if None in values:
            return "-"
        return " → ".join(_psnr(v) if name.endswith("psnr") else f"{v:.{digits}f}" for v in values)

    change = None if row["corruption"] == "clean" else gain(row)
    return [
        Entry(row["corruption"], row_class=row_class),
        *(pair("psnr", 1), pair("ssim", 3), pair("moving_psnr", 1)),
        "-" if change is None else f"{change:+z.1f}",
        *(pair("moving_ssim", 3), pair("flicker", 1)),
    ]
