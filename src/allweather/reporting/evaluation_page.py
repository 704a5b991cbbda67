"""An evaluation's `report.html`: one file that needs no other."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from allweather.core.files import write_text
from allweather.core.progress import progress
from allweather.evaluation import verdict
from allweather.evaluation.film import Film
from allweather.evaluation.results import FILMS, Results
from allweather.media.clips import write_clip, write_picture
from allweather.reporting.charts import confidence_chart, returns_chart, sweep_chart
from allweather.reporting.clips import Comparison
from allweather.reporting.pages import data_uri, render

PAGE = "report.html"


def write_evaluation_page(folder: Path) -> Path:
    """Writes the verdict, a table, a chart, a clip of each suite, and how it was all measured."""
    results = Results.read(folder)
    scores, sweeps, design = results.scores, results.sweeps, results.design
    clips = []
    with progress("Making the report", len(results.about["clips"])) as bar:
        for clip in results.about["clips"]:
            clips.append(clip | _embed(folder, clip["films"], design.video))
            bar.advance()
    swept = None
    if sweeps:
        worst = clips.pop()
        swept = {
            "chart": data_uri("image/svg+xml", sweep_chart(sweeps, scores[0].mean.value)),
            "table": verdict.sweep_table(sweeps),
            "score": format(worst["worst"], verdict.number_style(scores)),
            "clip": worst,
        }
    tabled = results.rows[: design.tabled * design.episodes]
    page = render(
        "evaluation.html.jinja",
        about=results.about,
        first=tabled[0],
        adapted=next((row for row in tabled if row["adapter"]), None),
        backgrounds=next((row for row in tabled if row.get("backgrounds")), None),
        suites={row["suite"]: row["suite_hash"] for row in tabled},
        episodes=design.episodes,
        verdict=verdict.verdict(scores, sweeps),
        columns=verdict.columns(scores),
        clean=scores[0],
        measure=verdict.measure(scores[0]),
        table=verdict.table(scores),
        chart=data_uri("image/svg+xml", returns_chart(scores)),
        clips=clips,
        swept=swept,
    )
    write_text(folder / PAGE, page)
    return folder / PAGE


def _embed(folder: Path, films: Mapping[str, str], video: bool) -> dict[str, Any]:
    """A comparison's pictures stream into the video, and the last is its poster."""
    comparison = Comparison(
        {title: Film.load(folder / FILMS / name) for title, name in films.items()}
    )
    last, columns = len(comparison) - 1, comparison.last.columns
    clip: dict[str, Any] = {"steps": last, "video": None, "confidence": None}
    if "confidence" in columns:
        chart = confidence_chart(columns["confidence"], columns["corruptions"].tolist())
        clip["confidence"] = data_uri("image/svg+xml", chart)
    with tempfile.TemporaryDirectory() as scratch:
        still, movie = Path(scratch, "still.png"), Path(scratch, "clip.mp4")
        if video:
            write_clip(movie, comparison, comparison.last.fps)
            clip["video"] = data_uri("video/mp4", movie.read_bytes())
        write_picture(still, comparison.picture(last))
        return clip | {"still": data_uri("image/png", still.read_bytes())}
