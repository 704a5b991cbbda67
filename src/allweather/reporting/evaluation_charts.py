"""The charts of an evaluation's page, narrow enough to be read on a phone."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from allweather.evaluation.statistics import Score, SeveritySweep
from allweather.evaluation.verdict import measure
from allweather.reporting.pages import to_uri

_INK = "#1f2933"
_SWEEP_COLUMNS = 3
_LEGEND_COLUMNS = 4
_STYLES = {False: ("Without the adapter", "#e3a34c"), True: ("With the adapter", "#4c8fd6")}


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
    figure = _figure(0.8 + (1.6 if columns > 2 else 2.4) * rows, top=0.65)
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
    axes = _figure(2.2, top=0.2 + 0.2 * math.ceil(len(colours) / _LEGEND_COLUMNS)).subplots()
    bands, start = {}, -0.5
    for name, steps in itertools.groupby(names):
        end = start + len(list(steps))
        if name != "clean":
            bands[name] = axes.axvspan(start, end, color=colours[name], alpha=0.3, linewidth=0)
        start = end
    axes.plot(confidence, ".-", color=_INK, linewidth=1.2, markersize=2)
    axes.set(xlim=(-0.5, start), ylim=(-0.03, 1.03), xlabel="Step", ylabel="Confidence")
    return to_uri(axes.figure, bands, fontsize=9, columns=_LEGEND_COLUMNS)


def _figure(height: float, top: float) -> Any:
    """Margins are given, in inches, because a layout engine would double the time to draw."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.6, height))
    figure.subplots_adjust(0.13, 0.55 / height, 0.98, 1 - top / height, wspace=0.12, hspace=0.55)
    return figure
