"""Learning curves: read from run folders, pooled over seeds, and drawn."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core import files, runs
from allweather.core.errors import InputError
from allweather.evaluation.chart import to_svg

log = logging.getLogger(__name__)

# A run's curve is the first of these that it logged.
MEASURES = {
    "eval_return": "Evaluation return",
    "return": "Training return",
    "reward_per_env_step": "Training reward per env step",
}


@dataclass(frozen=True)
class Curve:
    """One run's pixel policy, as it learnt.

    Attributes:
        folder: The run folder.
        config: Its settings.
        hardware: What it ran on.
        measure: One of `MEASURES`.
        env_steps: Where it was measured.
        values: What was measured there.
        minutes: How long it had run by the last of them.
    """

    folder: Path
    config: dict[str, Any]
    hardware: str
    measure: str
    env_steps: np.ndarray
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
        steps = np.unique(np.concatenate([curve.env_steps for curve in self.curves]))
        for curve in self.curves:
            steps = steps[(curve.env_steps[0] <= steps) & (steps <= curve.env_steps[-1])]
        return steps, np.array([np.interp(steps, c.env_steps, c.values) for c in self.curves])


def find_curves(folders: Sequence[Path]) -> list[Curve]:
    """Reads the training runs in and under the folders, finished or not."""
    found: dict[Path, Curve] = {}
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Give run folders, or one above them.")
        for path in sorted(folder.rglob("metrics.jsonl")):
            if curve := _read(path.parent):
                found.setdefault(path.resolve(), curve)
    if not found:
        raise InputError(
            f"No training run under {', '.join(map(str, folders))} has logged a return yet. Give "
            "folders that `allweather train` wrote."
        )
    return list(found.values())


def _read(folder: Path) -> Curve | None:
    path = folder / "config.json"
    saved = files.read_json(path) if path.exists() else {}
    if saved.get("job") != "train":
        return None
    files.check_format(path, saved.get("format"), runs.FORMAT)
    if saved.get("config", {}).get("data"):
        log.warning("%s learnt offline, so it has no curve over env steps.", folder)
        return None
    rows = [r for r in files.read_rows(folder / "metrics.jsonl") if r.get("stage") == "policy"]
    for measure in MEASURES:
        if points := [row for row in rows if measure in row]:
            try:
                columns = [[row["env_steps"], row[measure], row["seconds"]] for row in points]
                steps, values, seconds = np.array(columns, float).T
                config = saved["config"] | {
                    k: saved["config"][k] for k in ("task", "agent", "seed")
                }
                hardware = saved["provenance"]["hardware"]
            except (KeyError, TypeError, ValueError):
                raise InputError(f"The run in {folder} is damaged. Leave it out.") from None
            return Curve(folder, config, hardware, measure, steps, values, seconds[-1] / 60)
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
    return config | {"init": bool(config.get("init"))}


def _label(config: dict[str, Any], configs: list[dict[str, Any]]) -> str:
    on_task = [other for other in configs if other["task"] == config["task"]]
    twins = [other for other in on_task if other["agent"] == config["agent"]]

    def varies(key: str) -> bool:
        rivals = on_task if key in ("suite", "scene", "adapter") else twins
        return any(other.get(key) != config[key] for other in rivals)

    keys = [key for key in config if varies(key)]
    implied = {"suite": "suite_hash", "adapter": "adapter_output"}
    keys = [key for key in keys if key not in (implied.get(other) for other in keys)]
    return ", ".join([config["agent"], *(f"{key} {config[key]}" for key in keys)])


def curves_chart(groups: Sequence[Group]) -> bytes:
    """Draws groups of one task and measure: the mean, the range of the seeds, and each seed."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(8, 3.4 + 0.2 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for number, group in enumerate(groups):
        colour, (steps, values) = f"C{number % 10}", group.pooled()
        label = group.label if len(group.label) <= 70 else f"{group.label[:69]}…"
        label += f" ({len(values)} seed{'s' * (len(values) > 1)})"
        style = ".-" if len(steps) <= 12 else "-"
        axes.plot(steps, values.mean(0), style, color=colour, linewidth=2, label=label)
        axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.15, lw=0)
        for curve in group.curves:
            axes.plot(curve.env_steps, curve.values, color=colour, alpha=0.45, linewidth=0.7)
    axes.set(xlabel="Env steps", ylabel=MEASURES[groups[0].curves[0].measure], xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    columns = 4 if all(len(group.label) < 12 for group in groups) else 1
    legend = figure.legend(loc="outside upper center", ncols=columns, frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return to_svg(figure)
