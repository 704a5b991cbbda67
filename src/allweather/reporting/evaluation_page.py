"""An evaluation's stored files as scores, a verdict and `report.html`."""

import itertools
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allweather.core.errors import InputError
from allweather.core.files import check_format, read_json, read_rows
from allweather.core.progress import progress
from allweather.evaluation.film import Film, side_by_side
from allweather.evaluation.protocol import FORMAT, Condition
from allweather.evaluation.results import EPISODES, FILMS, SUMMARY, Design, Row, row_key
from allweather.evaluation.statistics import (
    Estimate,
    Score,
    SeveritySweep,
    read_severities,
    summarise,
)
from allweather.evaluation.verdict import measure, number_style, verdict
from allweather.media.panels import write_clip, write_picture
from allweather.reporting.charts import confidence_chart, returns_chart, sweep_chart
from allweather.reporting.pages import REPORT, embed, write_page
from allweather.reporting.tables import Table


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        about: What ran and where, and the clips of the page.
        rows: One for each episode, as in `episodes.jsonl`.
        scores: One for each suite without the adapter, and one with it.
        sweeps: One for each operator that was swept, without the adapter and with it.
        verdict: The findings, in sentences.
        report: The path of `report.html`.
        failures: A sentence for each suite that falls short of `fail_under`.
    """

    design: Design
    about: dict[str, Any]
    rows: list[Row]
    scores: list[Score]
    sweeps: list[SeveritySweep]
    verdict: list[str]
    report: Path
    failures: list[str]

    @classmethod
    def read(cls, folder: Path) -> "Evaluation":
        """Reads `report.json` and the rows that it asks for."""
        about = read_json(folder / SUMMARY)
        check_format(folder / SUMMARY, about.get("format"), FORMAT)
        asked = about.pop("design")
        design = Design(**asked | {"conditions": [Condition(*c) for c in asked["conditions"]]})
        stored = {row_key(row): row for row in read_rows(folder / EPISODES)}
        rows = []
        for condition, number in itertools.product(design.conditions, range(design.episodes)):
            row = stored[condition, number]
            if not condition.baseline:  # an earlier run may have had other names for the weights
                row |= {"policy": about["policy"], "adapter": row["adapter"] and about["adapter"]}
            rows.append(row)
        scores = summarise(rows, design.metric)
        tabled, sweeps = scores[: design.tabled], read_severities(design.severities, scores)
        findings = verdict(tabled, sweeps)
        return cls(design, about, rows, tabled, sweeps, findings, folder / REPORT, failures=[])

    def score(self, suite: str, adapted: bool = False) -> Score:
        """Returns a suite's score without the adapter, or with it."""
        for score in self.scores:
            if score.suite == suite and (score.adapter is not None) == adapted:
                return score
        side = "with" if adapted else "without"
        raise InputError(f"This evaluation did not run {suite!r} {side} an adapter.")


def write_evaluation_page(folder: Path) -> Path:
    """Writes the verdict, a table, a chart, a clip of each suite, and how it was all measured."""
    results = Evaluation.read(folder)
    scores, sweeps, design = results.scores, results.sweeps, results.design
    clips = []
    with progress("Making the report", len(results.about["clips"])) as bar:
        for clip in results.about["clips"]:
            clips.append(clip | _clip(folder, clip["films"], design.video))
            bar.advance()
    worst = clips.pop() if sweeps else None
    tabled = results.rows[: design.tabled * design.episodes]
    return write_page(
        folder,
        "evaluation.html.jinja",
        **vars(results),
        first=tabled[0],
        adapted=next((row for row in tabled if row["adapter"]), None),
        backgrounds=next((row for row in tabled if row.get("backgrounds")), None),
        suites={row["suite"]: row["suite_hash"] for row in tabled},
        episodes=design.episodes,
        clean=scores[0],
        measure=measure(scores[0]),
        table=scores_table(scores),
        chart=returns_chart(scores),
        clips=clips,
        worst=worst,
        number_style=number_style(scores),
        sweep_table=sweeps and sweep_table(sweeps),
        sweep_chart=sweeps and sweep_chart(sweeps),
    )


def scores_table(scores: Sequence[Score]) -> Table:
    first, style = scores[0], number_style(scores)
    heads = ["Suite", "Adapter", "Scene", measure(first).capitalize(), "95% interval"]
    heads += ["Of clean", "95% interval"]
    rows = []
    for score in scores:
        names = score.suite, "with" if score.adapter else "without", score.scene
        share = _cells(None if score is first else score.recovery, ".1%")
        rows.append([*names, *_cells(score.mean, style), *share])
    if first.metric != "success" and first.success is not None:
        heads.append("Success")
        for row, score in zip(rows, scores, strict=True):
            row.append(f"{score.success:.0%}")
    return Table.of(heads, rows, labels=3)


def sweep_table(sweeps: Sequence[SeveritySweep]) -> Table:
    """Each sweep's share of the clean return, at each severity."""
    rows = []
    for sweep in sweeps:
        half = f"over {sweep.severities[-1]:g}" if sweep.half is None else f"{sweep.half:.2f}"
        shares = [_cells(score.recovery, ".0%")[0] for score in sweep.scores[1:]]
        side = "with" if sweep.adapted else "without"
        rows.append([sweep.operator, side, half if sweep.scores[0].recovery else "", *shares])
    severities = [f"{severity:g}" for severity in sweeps[0].severities[1:]]
    return Table.of(["Operator", "Adapter", "Loses half at", *severities], rows, labels=2)


def _cells(estimate: Estimate | None, style: str) -> tuple[str, str]:
    if estimate is None:
        return "", ""
    ends = [format(end, style) for end in estimate.interval or ()]
    return format(estimate.value, style), " to ".join(ends).replace("% to", " to")


def _clip(folder: Path, names: Mapping[str, str], video: bool) -> dict[str, Any]:
    """A comparison's pictures stream into the video, and the last is its poster."""
    films = {title: Film.load(folder / FILMS / name) for title, name in names.items()}
    columns, fps = list(films.values())[-1]
    steps = max(film.length for film in films.values()) - 1
    clip: dict[str, Any] = {"steps": steps, "video": None, "confidence": None}
    if "confidence" in columns:
        clip["confidence"] = confidence_chart(columns["confidence"], list(columns["corruptions"]))
    with tempfile.TemporaryDirectory() as scratch:
        still, movie = Path(scratch, "still.png"), Path(scratch, "clip.mp4")
        if video:
            write_clip(movie, side_by_side(films), fps)
            clip["video"] = embed(movie)
        write_picture(still, next(side_by_side(films, start=steps)))
        return clip | {"still": embed(still)}
