"""An evaluation's `report.html`: one file that needs no other."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from allweather.core.progress import progress
from allweather.evaluation import verdict
from allweather.evaluation.film import Comparison, Film
from allweather.evaluation.results import FILMS, Results
from allweather.evaluation.severity import SeveritySweep
from allweather.evaluation.statistics import Estimate, Score
from allweather.media.panels import write_clip, write_picture
from allweather.reporting.charts import confidence_chart, returns_chart, sweep_chart
from allweather.reporting.pages import embed, write_page
from allweather.reporting.tables import Table

PAGE = "report.html"


def write_evaluation_page(folder: Path) -> Path:
    """Writes the verdict, a table, a chart, a clip of each suite, and how it was all measured."""
    results = Results.read(folder)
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
        about=results.about,
        first=tabled[0],
        adapted=next((row for row in tabled if row["adapter"]), None),
        backgrounds=next((row for row in tabled if row.get("backgrounds")), None),
        suites={row["suite"]: row["suite_hash"] for row in tabled},
        episodes=design.episodes,
        verdict=verdict.verdict(scores, sweeps),
        clean=scores[0],
        measure=verdict.measure(scores[0]),
        table=scores_table(scores),
        chart=returns_chart(scores),
        clips=clips,
        worst=worst,
        number_style=verdict.number_style(scores),
        sweep_table=sweeps and sweep_table(sweeps),
        sweep_chart=sweeps and sweep_chart(sweeps),
    )


def scores_table(scores: Sequence[Score]) -> Table:
    first, style = scores[0], verdict.number_style(scores)
    heads = ["Suite", "Adapter", "Scene", verdict.measure(first).capitalize(), "95% interval"]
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


def _clip(folder: Path, films: Mapping[str, str], video: bool) -> dict[str, Any]:
    """A comparison's pictures stream into the video, and the last is its poster."""
    comparison = Comparison(
        {title: Film.load(folder / FILMS / name) for title, name in films.items()}
    )
    last, columns = len(comparison) - 1, comparison.last.columns
    clip: dict[str, Any] = {"steps": last, "video": None, "confidence": None}
    if "confidence" in columns:
        clip["confidence"] = confidence_chart(columns["confidence"], columns["corruptions"])
    with tempfile.TemporaryDirectory() as scratch:
        still, movie = Path(scratch, "still.png"), Path(scratch, "clip.mp4")
        if video:
            write_clip(movie, comparison, comparison.last.fps)
            clip["video"] = embed(movie)
        write_picture(still, comparison.picture(last))
        return clip | {"still": embed(still)}
