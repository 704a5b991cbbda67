"""The scores of footage, as `scores.jsonl`, a verdict, a table and `report.html`."""

import dataclasses
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from allweather.core.files import check_format, read_rows, write_rows, write_text
from allweather.data import motion
from allweather.evaluation.footage import FORMAT, RUN, Trial
from allweather.evaluation.image_metrics import MAX_PSNR
from allweather.media.recordings import Span, shrunk
from allweather.reporting.pages import data_uri, render

SCORES, REPORT = OUTPUTS = ("scores.jsonl", "report.html")
COLUMNS = ("Corruption", "PSNR", "SSIM", "Moving PSNR", "Gain", "Moving SSIM", "Flicker")
HARMLESS_PSNR = 40.0
NOTABLE_DB = 0.1
SPANS_NAMED = 8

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
        return cls(rows, verdict(rows), folder / REPORT)


def write_scores(
    folder: Path, trial: Trial, facts: Row, training: Sequence[Span] = ()
) -> FootageScores:
    """Runs a trial and writes its two files. `training` is what a fit learnt from."""
    rows, pictures = trial.run()
    write_rows(folder / SCORES, rows)
    result = FootageScores(rows, verdict(rows), folder / REPORT)
    sizes = [(span.recording.size, shrunk(span.recording.size, trial.side)) for span in trial.spans]
    page = render(
        "footage.html.jinja",
        trial=trial,
        rows=rows,
        facts=facts,
        verdict=result.verdict,
        table=table(rows),
        scored=_names(trial.spans),
        training=_names(training),
        same_recording=training and training[0].recording == trial.spans[0].recording,
        scaled=next((pair for pair in sizes if pair[0] != pair[1]), None),
        pictures=[(rows[i]["corruption"], _embed(pictures[i])) for i in (*range(1, len(rows)), 0)],
        method={"run": RUN, "cap": MAX_PSNR, "threshold": motion.THRESHOLD},
    )
    write_text(result.report, page)
    return result


def suite_means(rows: Sequence[Row]) -> list[Row]:
    """Returns a row for each suite but clean, with the mean of its operators' scores."""

    def mean(values: list[float | None]) -> float | None:
        return None if None in values else float(np.mean(np.array(values)))

    means: list[Row] = []
    for suite in dict.fromkeys(row["suite"] for row in rows[1:]):
        own = [row for row in rows[1:] if row["suite"] == suite]
        sides = {
            side: {name: mean([row[side][name] for row in own]) for name in own[0][side]}
            for side in ("without", "with")
        }
        means.append({"suite": suite, "corruption": f"{suite}, mean", **sides})
    return means


def gain(row: Row, name: str = "moving_psnr") -> float | None:
    """Returns how much the adapter raises a score."""
    return None if row["with"][name] is None else row["with"][name] - row["without"][name]


def verdict(rows: Sequence[Row]) -> list[str]:
    """Says what the adapter gains, what it makes worse, and what it does to clean frames."""
    moves = rows[0]["with"]["moving_psnr"] is not None
    name, lines = "moving_psnr" if moves else "psnr", []
    for row in suite_means(rows):
        first, whole = _change(gain(row, name)), _change(gain(row, "psnr"))
        if moves:
            verb = first.split()[0] + " "
            whole = f"{first} on moving pixels, and {whole.removeprefix(verb)}"
        lines.append(f"Under {row['suite']} the adapter {whole} over the whole frame.")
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
    return [*lines, f"It {harm}: they come out at {psnr}, with an SSIM of {clean['ssim']:.3f}."]


def table(rows: Sequence[Row]) -> list[list[str]]:
    """Returns the cells under `COLUMNS`. Most read "without → with"."""
    lines = []
    for mean in suite_means(rows):
        own = [row for row in rows[1:] if row["suite"] == mean["suite"]]
        lines += own + [mean] * (len(own) > 1)
    return [_cells(row) for row in (*lines, rows[0])]


def _cells(row: Row) -> list[str]:
    def pair(name: str, digits: int) -> str:
        values = row["without"][name], row["with"][name]
        if None in values:
            return "-"
        exact = name.endswith("psnr")
        return " → ".join("exact" if exact and v >= MAX_PSNR else f"{v:.{digits}f}" for v in values)

    change = None if row["corruption"] == "clean" else gain(row)
    return [
        row["corruption"],
        *(pair("psnr", 1), pair("ssim", 3), pair("moving_psnr", 1)),
        "-" if change is None else f"{change:+z.1f}",
        *(pair("moving_ssim", 3), pair("flicker", 1)),
    ]


def _change(decibels: float | None) -> str:
    value = round(decibels or 0, 1)
    return f"{'loses' if value < 0 else 'gains'} {abs(value):.1f} dB"


def _names(spans: Sequence[Span]) -> str:
    more = len(spans) - SPANS_NAMED
    return ", ".join(map(str, spans[:SPANS_NAMED])) + f" and {more} more" * (more > 0)


def _embed(pictures: Sequence[np.ndarray]) -> str:
    """Returns a slow loop as a data URI, at a quality that keeps the noise."""
    buffer, (first, *rest) = io.BytesIO(), map(Image.fromarray, pictures)
    first.save(buffer, "WEBP", save_all=True, append_images=rest, duration=300, quality=92)
    return data_uri("image/webp", buffer.getvalue())
