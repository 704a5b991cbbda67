"""Learning curves: read from run folders, pooled over seeds, and drawn."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core import files, runs
from allweather.core.errors import InputError
from allweather.reporting.charts import to_svg
from allweather.reporting.comparison.names import grouped
from allweather.reporting.labels import one_line, read_labels
from allweather.reporting.pages import data_uri
from allweather.reporting.tables import Entry, Table

log = logging.getLogger(__name__)

# A run's curve is the first of these that it logged.
MEASURES = {
    "eval_return": "Evaluation return",
    "return": "Training return",
    "reward_per_env_step": "Training reward per env step",
}
AXES = {"env_steps": "Env steps", "updates": "Updates"}
_DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Curve:
    """One run's pixel policy, as it learnt.

    Attributes:
        folder: The run folder.
        config: Its settings.
        method: Its label, or else its agent.
        hardware: What it ran on.
        measure: One of `MEASURES`.
        axis: One of `AXES`. A run on stored episodes counts updates.
        steps: Where it was measured.
        values: What was measured there.
        minutes: How long it had run by the last of them.
    """

    folder: Path
    config: dict[str, Any]
    method: str
    hardware: str
    measure: str
    axis: str
    steps: np.ndarray
    values: np.ndarray
    minutes: float


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed. `label` tells it from the others of its task."""

    task: str
    label: str
    curves: list[Curve]

    def pooled(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the steps that every seed spans, (T,), and each seed's values, (seeds, T)."""
        steps = np.unique(np.concatenate([curve.steps for curve in self.curves]))
        for curve in self.curves:
            steps = steps[(curve.steps[0] <= steps) & (steps <= curve.steps[-1])]
        return steps, np.array([np.interp(steps, c.steps, c.values) for c in self.curves])


def find_curves(folders: Sequence[Path]) -> list[Curve]:
    """Reads the training runs in and under the folders, finished or not."""
    found: dict[Path, Curve] = {}
    for folder in folders:
        for path in sorted(folder.rglob("metrics.jsonl")):
            if curve := _read(path.parent):
                found.setdefault(path.resolve(), curve)
    return list(found.values())


def _read(folder: Path) -> Curve | None:
    path = folder / "config.json"
    saved = files.read_json(path) if path.exists() else {}
    if saved.get("job") != "train":
        return None
    files.check_format(path, saved.get("format"), runs.FORMAT)
    axis = "updates" if saved.get("config", {}).get("data") else "env_steps"
    labels = read_labels(folder)
    rows = [r for r in files.read_rows(folder / "metrics.jsonl") if r.get("stage") == "policy"]
    for measure in MEASURES:
        if points := [row for row in rows if measure in row]:
            try:
                columns = [[row[axis], row[measure], row["seconds"]] for row in points]
                steps, values, seconds = np.array(columns, float).T
                config = saved["config"] | {
                    k: saved["config"][k] for k in ("task", "agent", "seed")
                }
                hardware = saved["provenance"]["hardware"]
            except (KeyError, TypeError, ValueError):
                raise InputError(f"The run in {folder} is damaged. Leave it out.") from None
            if labels.method:  # each seed of a method may have an adapter and data of its own
                config |= {key: bool(config.get(key)) for key in ("adapter", "data")}
            method, minutes = labels.method or config["agent"], seconds[-1] / 60
            return Curve(folder, config, method, hardware, measure, axis, steps, values, minutes)
    log.warning("%s has logged no return of a pixel policy yet, and is left out.", folder)
    return None


def group_curves(curves: Sequence[Curve]) -> list[Group]:
    """Pools seeds. Runs with any other setting unlike are never pooled."""
    alike: dict[str, dict[int, Curve]] = defaultdict(dict)
    for curve in curves:
        key = files.to_json({**dict(sorted(_shared(curve).items())), "measure": curve.measure})
        first = alike[key].setdefault(curve.config["seed"], curve)
        if first is not curve:
            log.warning("%s repeats the seed of %s, and is left out.", curve.folder, first.folder)
    pools = [[pool[seed] for seed in sorted(pool)] for pool in alike.values()]
    configs = [_shared(pool[0]) for pool in pools]
    groups = [
        Group(config["task"], _label(config, configs), pool)
        for config, pool in zip(configs, pools, strict=True)
    ]
    return sorted(groups, key=lambda group: (group.task, group.label))


def _shared(curve: Curve) -> dict[str, Any]:
    """The settings that seeds have in common. Each may start from its own earlier run."""
    config = {key: value for key, value in curve.config.items() if key != "seed"}
    return config | {"init": bool(config.get("init")), "method": curve.method}


def _label(config: dict[str, Any], configs: list[dict[str, Any]]) -> str:
    on_task = [other for other in configs if other["task"] == config["task"]]
    twins = [other for other in on_task if other["method"] == config["method"]]

    def varies(key: str) -> bool:
        unnamed = (
            ("suite", "scene", "adapter") if config["method"] == config["agent"] else ("suite",)
        )
        rivals = on_task if key in unnamed else twins
        return any(other.get(key) != config[key] for other in rivals)

    keys = [key for key in config if varies(key)]
    implied = {"suite": "suite_hash", "adapter": "adapter_output"}
    keys = [key for key in keys if key not in (implied.get(other) for other in keys)]
    return one_line(", ".join([config["method"], *(f"{key} {config[key]}" for key in keys)]))


def curve_panels(groups: Sequence[Group]) -> Iterator[tuple[str, Table]]:
    """Yields a chart for each task and measure, and a table of its seeds' last points."""
    labels = list(dict.fromkeys(group.label for group in groups))
    panels = grouped(groups, lambda g: (g.task, g.curves[0].measure, g.curves[0].axis))
    for (task, measure, axis), members in panels.items():
        heads = ["Method", "Hardware", "Seed", AXES[axis], MEASURES[measure], "Minutes"]
        caption = f"{MEASURES[measure]} against {AXES[axis].lower()} on {task}"
        rows = [[_last_point(group, curve) for curve in group.curves] for group in members]
        table = Table(one_line(task), caption, heads, 2, rows)
        yield data_uri("image/svg+xml", _chart(members, labels)), table


def _last_point(group: Group, curve: Curve) -> list[Entry]:
    value = f"{curve.values[-1]:.{1 if abs(curve.values[-1]) >= 10 else 2}f}"
    names = group.label, one_line(curve.hardware), str(curve.config["seed"])
    return list(map(Entry, [*names, f"{curve.steps[-1]:,.0f}", value, f"{curve.minutes:.1f}"]))


def _chart(groups: Sequence[Group], labels: Sequence[str]) -> bytes:
    """Draws groups of one task and measure: the mean, the range of the seeds, and each seed.

    A group's place in `labels` picks its colour and dashes, so that they hold across charts.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    longest = max(len(group.label) for group in groups)
    columns = 3 if longest < 13 else 2 if longest < 28 else 1
    figure = Figure(figsize=(6.4, 3.2 + 0.2 * len(groups) / columns), layout="constrained")
    axes = figure.subplots()
    for group in groups:
        number = labels.index(group.label)
        colour, (steps, values) = f"C{number % 10}", group.pooled()
        label = group.label if len(group.label) <= 70 else f"{group.label[:69]}…"
        label += f" ({len(values)} seeds)" if len(values) > 1 else " (1 seed)"
        style = ("." if len(steps) <= 12 else "") + _DASHES[number // 10 % len(_DASHES)]
        axes.plot(steps, values.mean(0), style, color=colour, linewidth=2, label=label)
        axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.15, lw=0)
        for curve in group.curves:
            axes.plot(curve.steps, curve.values, color=colour, alpha=0.45, linewidth=0.7)
    first = groups[0].curves[0]
    axes.set(xlabel=AXES[first.axis], ylabel=MEASURES[first.measure], xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    # Matplotlib's font lacks most scripts, so the browser draws names that are not plain ASCII.
    plain = all(group.label.isascii() for group in groups)
    with rc_context({"svg.fonttype": "path" if plain else "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return to_svg(figure)
