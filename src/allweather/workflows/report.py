"""`report`: one page from many runs."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.evaluation.curves import MEASURES, Group, curves_chart, find_curves, group_curves
from allweather.evaluation.pages import data_uri, render

log = logging.getLogger(__name__)

_MARK = "allweather report"


def report(runs: StrPath | Sequence[StrPath], out: StrPath = "report") -> Path:
    """Draws the learning curves of training runs, pooled over their seeds.

    Args:
        runs: Run folders of `train`, finished or not, or folders above them.
        out: The folder for report.html. An earlier page from this command is replaced.

    Returns:
        The page.
    """
    folders = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not folders:
        raise InputError("Name at least one run folder.")
    page = Path(out) / "report.html"
    if page.exists() and f'content="{_MARK}"'.encode() not in page.read_bytes():
        raise InputError(f"{page} comes from other work. Choose another output folder.")
    by_panel: dict[tuple[str, str], list[Group]] = defaultdict(list)
    for group in group_curves(find_curves(folders)):
        by_panel[group.task, group.curves[0].measure].append(group)
    panels = [
        {
            "task": task,
            "measure": MEASURES[measure],
            "chart": data_uri("image/svg+xml", curves_chart(groups)),
            "rows": [row for group in groups for row in _rows(group)],
        }
        for (task, measure), groups in by_panel.items()
    ]
    files.write_text(page, render("curves.html.jinja", panels=panels, mark=_MARK))
    log.info("Saved %s.", page)
    return page


def _rows(group: Group) -> list[list[object]]:
    return [
        [
            group.label,
            curve.config["seed"],
            f"{curve.env_steps[-1]:,.0f}",
            f"{curve.values[-1]:.{1 if abs(curve.values[-1]) >= 10 else 2}f}",
            f"{curve.minutes:.1f}",
            curve.hardware,
        ]
        for curve in group.curves
    ]
