"""An evaluation's stored files as scores, a verdict and `report.html`."""

import itertools
import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core.progress import progress
from allweather.evaluation.film import Film, side_by_side
from allweather.evaluation.outcome import Evaluation
from allweather.evaluation.results import FILMS
from allweather.evaluation.statistics import (
    Estimate,
    Score,
    SeveritySweep,
)
from allweather.evaluation.verdict import measure, number_style
from allweather.media.panels import write_clip, write_picture
from allweather.reporting.pages import LEGEND_COLUMNS, embed, to_uri, write_page
from allweather.reporting.tables import Table

_INK = "#1f2933"
_SWEEP_COLUMNS = 4
_STYLES = {False: ("Without the adapter", "#e3a34c"), True: ("With the adapter", "#4c8fd6")}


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


def returns_chart(scores: Sequence[Score]) -> str:
    """Draws a bar with its interval for each condition, and a dot for each episode."""
    names = [score.suite for score in scores]
    for index, score in enumerate(scores[1:], start=1):
        if score.suite == "clean" and score.adapter is None:
            names[index] = f"clean, {score.scene} scene"
    suites = list(dict.fromkeys(names))
    paired = any(score.adapter for score in scores)
    axes = _figure(1.0 + 0.33 * len(scores), top=0.4 if paired else 0.1).subplots()
    bars = {}
    for name, score in zip(names, scores, strict=True):
        adapted = score.adapter is not None
        label, colour = _STYLES[adapted]
        y = suites.index(name) + (0.4 * adapted - 0.2) * paired
        floor = score.baseline or 0
        bars[label] = axes.barh(y, score.mean.value - floor, 0.36, left=floor, color=colour)[0]
        spread = np.linspace(-0.13, 0.13, len(score.returns) + 2)[1:-1]
        axes.plot(score.returns, y + spread, ".", color=_INK, alpha=0.45, markersize=4)
        if score.mean.interval:
            axes.plot(score.mean.interval, [y, y], "|-", color=_INK, markersize=9)
    ticks = axes.set_yticks(range(len(suites)), suites, parse_math=False)
    widest = max(tick.label1.get_window_extent().width for tick in ticks)
    axes.figure.subplots_adjust(left=min(0.025 + widest / axes.figure.bbox.width, 0.8))
    axes.invert_yaxis()
    axes.set_xlabel(measure(scores[0]).capitalize())
    return to_uri(axes.figure, bars if paired else {})


def sweep_chart(sweeps: Sequence[SeveritySweep]) -> str:
    """Draws return against severity for each operator, and marks where half of it is lost."""
    clean = sweeps[0].scores[0]
    floor = clean.baseline or 0
    half = (clean.mean.value + floor) / 2
    operators = list(dict.fromkeys(sweep.operator for sweep in sweeps))
    columns = min(len(operators), _SWEEP_COLUMNS)
    rows = math.ceil(len(operators) / columns)
    figure = _figure(0.8 + (1.9 if columns > 2 else 2.8) * rows, top=0.65)
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for axes in grid[len(operators) :]:
        axes.remove()
    lines = {}
    for sweep in sweeps:
        axes = grid[operators.index(sweep.operator)]
        label, colour = _STYLES[sweep.adapted]
        means = [score.mean for score in sweep.scores]
        ends = np.array([mean.interval or (mean.value, mean.value) for mean in means])
        axes.fill_between(sweep.severities, *ends.T, color=colour, alpha=0.25, linewidth=0)
        (lines[label],) = axes.plot(sweep.severities, [m.value for m in means], ".-", color=colour)
        if sweep.half is not None:
            axes.plot(sweep.half, half, "o", color=_INK, markerfacecolor="white", zorder=3)
        axes.axhline(half, color=_INK, linestyle=":", linewidth=0.8)
        axes.set_title(sweep.operator, fontsize=10, parse_math=False)
        axes.set_xlim(-0.04, 1.04)
    grid[0].set_ylim(bottom=min(grid[0].get_ylim()[0], floor))
    figure.supxlabel("Severity", fontsize=10)
    figure.supylabel(measure(clean).capitalize(), fontsize=10, x=0.005)
    return to_uri(figure, lines if len(lines) > 1 else {})


def confidence_chart(confidence: np.ndarray, corruptions: Iterable[str]) -> str:
    """Draws the adapter's confidence at each step, over a band for each corruption."""
    # Stacked operators give more names than colours can tell apart, so the last one stands.
    names = [name.split("+")[-1] for name in corruptions]
    colours = {name: f"C{number}" for number, name in enumerate(dict.fromkeys(names))}
    axes = _figure(2.4, top=0.2 + 0.2 * math.ceil(len(colours) / LEGEND_COLUMNS)).subplots()
    bands, start = {}, -0.5
    for name, steps in itertools.groupby(names):
        end = start + len(list(steps))
        if name != "clean":
            bands[name] = axes.axvspan(start, end, color=colours[name], alpha=0.3, linewidth=0)
        start = end
    axes.plot(confidence, ".-", color=_INK, linewidth=1.2, markersize=2)
    axes.set(xlim=(-0.5, start), ylim=(-0.03, 1.03), xlabel="Step", ylabel="Confidence")
    return to_uri(axes.figure, bands, fontsize=8)


def _figure(height: float, top: float) -> Any:
    """Margins are given, in inches, because a layout engine would double the time to draw."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, height))
    figure.subplots_adjust(0.1, 0.55 / height, 0.98, 1 - top / height, wspace=0.12, hspace=0.45)
    return figure
