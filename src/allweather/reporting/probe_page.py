"""The page of `probe`: its table, and what a world model draws of an episode."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from allweather.core import files
from allweather.media.panels import grid, panel, write_clip, write_picture
from allweather.reporting.pages import embed, write_page
from allweather.reporting.tables import Table

COLUMNS, FPS = 6, 15
HEADINGS = {"state": "Positions (R²)", "distractor": "Distractor (R²)", "mode": "Mode (accuracy)"}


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
