"""Learning curves: read from run folders, pooled over seeds, and drawn."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core import files, runs
from allweather.core.errors import InputError
from allweather.core.formats import upgrade_settings
from allweather.reporting.comparison.episodes import find_files, noted, one_line, read_labels
from allweather.reporting.pages import to_uri
from allweather.reporting.tables import Entry, Table, grouped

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
        settings: What it shares with other seeds. Its `method` is its label, or else its agent.
        measure: One of `MEASURES`, which `values` holds.
        axis: One of `AXES`, which `steps` counts. A run on stored episodes counts updates.
        minutes: How long it had run by its last point.
    """

    folder: Path
    task: str
    settings: dict[str, Any]
    seed: int
    hardware: str
    measure: str
    axis: str
    steps: np.ndarray
    values: np.ndarray
    minutes: float


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed. `label` tells it from the others of its task."""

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
    found: dict[Path, list[Curve]] = {}
    for folder in folders:
        for path in find_files(folder, "metrics.jsonl"):
            found.setdefault(path.resolve(), _read(path.parent))
    return [curve for curves in found.values() for curve in curves]


def _read(folder: Path) -> list[Curve]:
    """Returns a run's curve, or one for each suite that it was evaluated under."""
    path = folder / "config.json"
    saved = files.read_json(path) if path.exists() else {}
    if saved.get("job") != "train":
        return []
    files.check_format(path, saved.get("format"), runs.FORMAT)
    axis = "updates" if saved.get("config", {}).get("data") else "env_steps"
    labels = read_labels(folder)
    rows = [r for r in files.read_rows(folder / "metrics.jsonl") if r.get("stage") == "policy"]
    measure = next((name for name in MEASURES if any(name in row for row in rows)), None)
    if measure is None:
        log.warning("%s has logged no return of a pixel policy yet, and is left out.", folder)
        return []
    try:
        suites = list(saved["config"].get("eval_suites", ())) if measure == "eval_return" else []
        keys = {suite: f"{measure}/{suite}" for suite in suites} or {"": measure}
        points = {
            suite: np.array([[r[axis], r[key], r["seconds"]] for r in rows if key in r], float).T
            for suite, key in keys.items()
        }
        settings = upgrade_settings(saved["config"])
        seed, hardware = settings.pop("seed"), saved["provenance"]["hardware"]
        task, agent = settings["task"], settings["agent"]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"The run in {folder} is damaged. Leave it out.") from None
    # Each seed may start from its own earlier run, and a method's from its own adapter and data.
    by_seed = ("adapter", "eval_adapter", "data", "init") if labels.method else ("init",)
    settings |= {key: bool(settings.get(key)) for key in by_seed}
    note = "oracle labels" if settings.get("labeller") == "oracle" else None
    settings["method"] = noted(labels.method or agent, note)
    settings.pop("eval_suites", None)
    return [
        Curve(
            folder,
            task,
            settings | {"under": suite},
            seed,
            hardware,
            measure,
            axis,
            x,
            y,
            s[-1] / 60,
        )
        for suite, (x, y, s) in points.items()
        if len(x)
    ]


def group_curves(curves: Sequence[Curve]) -> list[Group]:
    """Pools seeds. Runs with any other setting unlike are never pooled."""
    groups = []
    for alike in grouped(curves, lambda c: repr((sorted(c.settings.items()), c.measure))).values():
        seeds: dict[int, Curve] = {}
        for curve in alike:
            first = seeds.setdefault(curve.seed, curve).folder
            if first != curve.folder:
                log.warning("%s repeats the seed of %s, and is left out.", curve.folder, first)
        label = _label(alike[0].settings, [curve.settings for curve in curves])
        groups.append(Group(label, [seeds[seed] for seed in sorted(seeds)]))
    return sorted(groups, key=lambda group: (group.curves[0].task, group.label))


def _label(config: dict[str, Any], configs: list[dict[str, Any]]) -> str:
    """Names the method, and the settings that tell it from the others of its task."""
    on_task = [other for other in configs if other["task"] == config["task"]]
    twins = [other for other in on_task if other["method"] == config["method"]]
    unnamed = ("suite", "scene", "adapter") if config["method"] == config["agent"] else ("suite",)
    keys = [
        key
        for key, value in config.items()
        if any(other.get(key) != value for other in (on_task if key in unnamed else twins))
    ]
    keys = [key for key in keys if key != "under"]
    implied = {"suite": "suite_hash", "adapter": "adapter_output"}
    keys = [key for key in keys if key not in map(implied.get, keys)]
    return one_line(", ".join([config["method"], *(f"{key} {config[key]}" for key in keys)]))


def curve_panels(groups: Sequence[Group]) -> Iterator[tuple[str, Table]]:
    """Yields a chart for each task and measure, and a table of its seeds' last points."""
    labels = list(dict.fromkeys(group.label for group in groups))

    def panel(curve: Curve) -> tuple[str, str, str]:
        suite = curve.settings["under"]
        return f"{curve.task} under {suite}" if suite else curve.task, curve.measure, curve.axis

    panels = grouped(groups, lambda group: panel(group.curves[0]))
    for (task, measure, axis), members in panels.items():
        heads = ["Method", "Hardware", "Seed", AXES[axis], MEASURES[measure], "Minutes"]
        caption = f"{MEASURES[measure]} against {AXES[axis].lower()} on {task}"
        rows = [[_last_point(group, curve) for curve in group.curves] for group in members]
        table = Table(one_line(task), caption, heads, 2, rows)
        yield _chart(members, labels), table


def _last_point(group: Group, curve: Curve) -> list[Entry]:
    value = f"{curve.values[-1]:.{1 if abs(curve.values[-1]) >= 10 else 2}f}"
    names = group.label, one_line(curve.hardware), str(curve.seed)
    return list(map(Entry, [*names, f"{curve.steps[-1]:,.0f}", value, f"{curve.minutes:.1f}"]))


def _chart(groups: Sequence[Group], labels: Sequence[str]) -> str:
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
    legend = figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    # Matplotlib's font lacks most scripts, so the browser draws names that are not plain ASCII.
    plain = all(group.label.isascii() for group in groups)
    with rc_context({"svg.fonttype": "path" if plain else "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return to_uri(figure, {})
