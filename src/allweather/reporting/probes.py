"""The results of `probe`: the page of one, and tables that pool a labelled method's seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from allweather.core import files
from allweather.core.errors import InputError
from allweather.media.panels import grid, panel, write_clip, write_picture
from allweather.reporting.comparison.episodes import one_line, read_labels
from allweather.reporting.pages import embed, write_page
from allweather.reporting.tables import MISSING, Entry, Section, Table, grouped

FORMAT = 1
_SETTINGS = ("suite", "clips", "policy", "data", "frames", "episode_steps", "adapter")
COLUMNS, FPS = 6, 15
HEADINGS = {"state": "Positions (R²)", "distractor": "Distractor (R²)", "mode": "Mode (accuracy)"}


class Probe(NamedTuple):
    """One probe. `setting` follows `_SETTINGS`, and `scores` is `{latent: {target: score}}`."""

    task: str
    method: str
    setting: tuple[str, ...]
    weights: str
    scores: dict[str, dict[str, float]]


def find_probes(folders: Sequence[Path]) -> list[Probe]:
    """Reads the finished probes in and under the folders. Of two that are alike, one counts."""
    found: dict[tuple[object, ...], Probe] = {}
    for folder in folders:
        for path in sorted(path for _, _, paths in files.walk(folder) for path in paths):
            if path.name == "probe-config.json" and path.with_name("probe.json").is_file():
                probe = _read(path)
                found.setdefault(probe[:-1], probe)
    return [found[key] for key in sorted(found)]


def _read(path: Path) -> Probe:
    saved, labels = files.read_json(path), read_labels(path.parent)
    files.check_format(path, saved.get("format"), FORMAT)
    written = files.read_json(path.with_name("probe.json"))
    try:
        config = {key: one_line(value) for key, value in saved["config"].items()}
        config["adapter"] = config["adapter"] and (labels.adapter or config["adapter"])
        scores = {
            one_line(latent): {target: float(score) for target, score in row.items()}
            for latent, row in written.items()
        }
        method = labels.method or f"{config['agent']} ({config['weights']})"
        setting = tuple(config[key] for key in _SETTINGS)
        return Probe(config["task"], method, setting, config["weights"], scores)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"The probe in {path.parent} is damaged. Leave it out.") from None


def probe_sections(probes: Sequence[Probe]) -> list[Section]:
    """Returns one section, with a table for each task, or none if there is no probe."""
    tables = [_table(*item) for item in grouped(probes, lambda p: p.task).items()]
    note = (
        "Each figure is how well a linear probe reads a target from a frozen latent, on held-out "
        "episodes. Under a mean over seeds stands their range."
    )
    return [Section("Probes", [note], tables)] if tables else []


def _table(task: str, probes: Sequence[Probe]) -> Table:
    targets = [t for t in HEADINGS if any(t in row for p in probes for row in p.scores.values())]
    groups = []
    for (method, setting), seeds in grouped(probes, lambda p: (p.method, p.setting)).items():
        details = [
            f"{key} {value or 'none'}"
            for place, (key, value) in enumerate(zip(_SETTINGS, setting, strict=True))
            if (key in ("suite", "adapter") and value)
            or any(other.setting[place] != value for other in probes)
        ]
        rows = []
        for latent in dict.fromkeys(latent for seed in seeds for latent in seed.scores):
            scores = [seed.scores[latent] for seed in seeds if latent in seed.scores]
            cells = [_entry([row[t] for row in scores if t in row]) for t in targets]
            names = Entry(method, ", ".join(details)), Entry(latent), Entry(str(len(scores)))
            rows.append([*names, *cells])
        groups.append(rows)
    heads = ["Method", "Latent", "Seeds", *(HEADINGS[target] for target in targets)]
    return Table(f"Probes on {task}", "", heads, 2, groups)


def _entry(scores: Sequence[float]) -> Entry:
    if not scores:
        return Entry(MISSING)
    ends = f"{min(scores):z.2f} to {max(scores):z.2f}" if len(scores) > 1 else ""
    return Entry(f"{fmean(scores):z.2f}".replace("-", "−"), ends.replace("-", "−"))


def table(scores: Mapping[str, Mapping[str, float]]) -> Table:
    targets = list(scores["chance"])
    rows = [[name, *(f"{row[t]:z.2f}" for t in targets)] for name, row in scores.items()]
    return Table.of(["Latent", *(HEADINGS[target] for target in targets)], rows)


def write_views(folder: Path, views: Mapping[str, np.ndarray]) -> None:
    """Writes picture.png and clip.webp. Each view is (T, H, W, 3) uint8."""
    length = len(next(iter(views.values())))
    shown = np.unique(np.linspace(0, length - 1, COLUMNS).round().astype(int))
    rows = [[panel(view[t], f"{name}, {t}", 128) for t in shown] for name, view in views.items()]
    write_picture(folder / "picture.png", grid(rows))
    steps = (grid([[panel(v[t], name, 192) for name, v in views.items()]]) for t in range(length))
    write_clip(folder / "clip.webp", steps, FPS)


def write_probe_page(folder: Path) -> Path:
    """Writes report.html from the folder's other files."""
    scores = files.read_json(folder / "probe.json")
    return write_page(
        folder,
        "probe.html.jinja",
        table=table(scores) if scores["chance"] else None,
        picture=embed(folder / "picture.png"),
        clip=embed(folder / "clip.webp"),
        **files.read_json(folder / "probe-config.json")["page"],
    )
