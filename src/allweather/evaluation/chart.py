"""The report's chart."""

import io
from collections.abc import Sequence

import numpy as np

from allweather.evaluation.statistics import Score

_STYLES = {False: ("Without the adapter", "#e3a34c"), True: ("With the adapter", "#4c8fd6")}


def returns_chart(scores: Sequence[Score]) -> bytes:
    """Draws a bar with its interval for each condition, and a dot for each episode, as SVG."""
    from matplotlib.figure import Figure

    suites = list(dict.fromkeys(score.suite for score in scores))
    paired = any(score.adapter for score in scores)
    figure = Figure(figsize=(8, 1.0 + 0.33 * len(scores)), layout="constrained")
    axes = figure.subplots()
    bars = {}
    for score in scores:
        adapted = score.adapter is not None
        label, colour = _STYLES[adapted]
        y = suites.index(score.suite) + (0.4 * adapted - 0.2) * paired
        bars[label] = axes.barh(y, score.mean.value, 0.36, color=colour)[0]
        spread = np.linspace(-0.13, 0.13, len(score.returns) + 2)[1:-1]
        axes.plot(score.returns, y + spread, ".", color="#1f2933", alpha=0.45, markersize=4)
        if score.mean.interval:
            axes.plot(score.mean.interval, [y, y], "|-", color="#1f2933", markersize=9)
    axes.set_yticks(range(len(suites)), suites)
    axes.invert_yaxis()
    axes.set_xlabel("Return")
    axes.spines[["top", "right"]].set_visible(False)
    if paired:
        figure.legend(bars.values(), bars, loc="outside upper center", ncols=2, frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
