"""The report's charts, as SVG."""

import io
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from allweather.evaluation.severity import SeveritySweep
from allweather.evaluation.statistics import Score
from allweather.evaluation.verdict import measure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INK = "#1f2933"
_SWEEP_COLUMNS = 4
_STYLES = {False: ("Without the adapter", "#e3a34c"), True: ("With the adapter", "#4c8fd6")}


def returns_chart(scores: Sequence[Score]) -> bytes:
    """Draws a bar with its interval for each condition, and a dot for each episode."""
    from matplotlib.figure import Figure

    names = [score.suite for score in scores]
    for index, score in enumerate(scores[1:], start=1):
        if score.suite == "clean" and score.adapter is None:
            names[index] = f"clean, {score.scene} scene"
    suites = list(dict.fromkeys(names))
    paired = any(score.adapter for score in scores)
    figure = Figure(figsize=(8, 1.0 + 0.33 * len(scores)), layout="constrained")
    axes = figure.subplots()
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
    axes.set_yticks(range(len(suites)), suites, parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(measure(scores[0]).capitalize())
    axes.spines[["top", "right"]].set_visible(False)
    if paired:
        figure.legend(bars.values(), bars, loc="outside upper center", ncols=2, frameon=False)
    return to_svg(figure)


def sweep_chart(sweeps: Sequence[SeveritySweep], clean: float) -> bytes:
    """Draws return against severity for each operator, and marks where half of `clean` is lost."""
    from matplotlib.figure import Figure

    first = sweeps[0].scores[0]
    floor = first.baseline or 0
    half = (clean + floor) / 2
    operators = list(dict.fromkeys(sweep.operator for sweep in sweeps))
    columns = min(len(operators), _SWEEP_COLUMNS)
    rows = -(-len(operators) // columns)
    figure = Figure(figsize=(8, 0.8 + (1.9 if columns > 2 else 2.8) * rows), layout="constrained")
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
        axes.spines[["top", "right"]].set_visible(False)
    grid[0].set_ylim(bottom=min(grid[0].get_ylim()[0], floor))
    figure.supxlabel("Severity", fontsize=10)
    figure.supylabel(measure(first).capitalize(), fontsize=10)
    if len(lines) > 1:
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=2, frameon=False)
    return to_svg(figure)


def confidence_chart(confidence: np.ndarray, corruptions: Sequence[str]) -> bytes:
    """Draws the adapter's confidence at each step, over a band for each corruption."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.4), layout="constrained")
    axes = figure.subplots()
    # Stacked operators give more names than colours can tell apart, so the last one stands.
    names = [name.split("+")[-1] for name in corruptions]
    colours = dict(zip(dict.fromkeys(names), itertools.cycle(colormaps["tab10"](range(10)))))
    bands, start = {}, 0
    for name, steps in itertools.groupby(names):
        end = start + len(list(steps))
        if name != "clean":
            style = {"color": colours[name], "alpha": 0.3, "linewidth": 0}
            bands[name] = axes.axvspan(start - 0.5, end - 0.5, **style)
        start = end
    axes.plot(confidence, ".-", color=_INK, linewidth=1.2, markersize=2)
    axes.set(xlim=(-0.5, start - 0.5), ylim=(-0.03, 1.03), xlabel="Step", ylabel="Confidence")
    axes.spines[["top", "right"]].set_visible(False)
    if bands:
        legend = {"ncols": min(len(bands), 7), "frameon": False, "fontsize": 8}
        figure.legend(bands.values(), bands, loc="outside upper center", **legend)
    return to_svg(figure)


def to_svg(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
