"""`report`: one page from many runs."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.reporting.comparison import formats
from allweather.reporting.comparison.episodes import find_episodes
from allweather.reporting.comparison.lines import gather
from allweather.reporting.comparison.names import grouped
from allweather.reporting.comparison.probes import find_probes, probe_sections
from allweather.reporting.comparison.published import published_sections
from allweather.reporting.comparison.tables import Entry, Table, our_sections
from allweather.reporting.curves import (
    AXES,
    MEASURES,
    Group,
    curves_chart,
    find_curves,
    group_curves,
)
from allweather.reporting.labels import one_line
from allweather.reporting.pages import data_uri, render

log = logging.getLogger(__name__)


def report(runs: StrPath | Sequence[StrPath], out: StrPath = "report") -> Path:
    """Merges runs into one page of scores, learning curves and the papers' figures beside them.

    Args:
        runs: Folders of `evaluate`, `harden`, `train` or `probe`, finished or not; folders above
            them; or .jsonl files of episodes. Up to 512 MiB of episodes are read.
        out: The folder for report.html, and for its tables as CSV, Markdown and LaTeX. Earlier
            files from this command are replaced, and no others.

    Returns:
        The page.
    """
    sources, folder = _sources(runs), Path(out)
    folders, page = [source for source in sources if source.is_dir()], folder / "report.html"
    _check_ours(page)
    with _notices() as notices:
        lines = gather(find_episodes(sources))
        groups, probes = group_curves(find_curves(folders)), find_probes(folders)
    if not (lines or groups or probes):
        raise InputError(
            f"No training run under {', '.join(map(str, sources))} has logged a return yet, and "
            "there is no finished episode or probe. Give what `allweather evaluate`, `train`, "
            "`probe` or `sweep` wrote."
        )
    for name in formats.FIRST_LINES if lines or probes else ():
        _check_ours(folder / name)
    files.make_folder(folder)
    sections = [*our_sections(lines), *published_sections(lines), *probe_sections(probes)]
    texts = {
        "tables.csv": lines and formats.our_csv(lines),
        "published.csv": formats.published_csv(lines),
        "tables.md": sections and formats.markdown(sections),
        "tables.tex": sections and formats.latex(sections),
    }
    beside = {name: text for name, text in texts.items() if text}
    html = render(
        "comparison/page.html.jinja",
        mark=formats.MARK,
        legend=formats.LEGEND if lines else "",
        beside=beside,
        notices=notices,
        sections=sections,
        panels=list(_panels(groups)),
    )
    for name in texts:
        if name in beside:
            files.write_text(folder / name, beside[name])
        elif _is_ours(folder / name):  # it would pass for a table of this page
            (folder / name).unlink()
    files.write_text(page, html)
    log.info("Saved %s%s.", page, f", with {', '.join(beside)} beside it" * bool(beside))
    return page


def _sources(runs: StrPath | Sequence[StrPath]) -> list[Path]:
    sources = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not sources:
        raise InputError("Name at least one run folder.")
    for source in sources:
        if not source.is_dir() and not (source.is_file() and source.suffix == ".jsonl"):
            raise InputError(
                f"There is no folder or .jsonl file {source}. Give run folders, one above them, or "
                "files of episodes."
            )
    return sources


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**10).decode("utf-8-sig", "replace")
    if path.name == "report.html":
        return f'content="{formats.MARK}"' in start
    return start.splitlines()[:1] == [formats.FIRST_LINES[path.name]]


def _check_ours(path: Path) -> None:
    if path.exists() and not _is_ours(path):
        raise InputError(f"{path} comes from other work. Choose another output folder.")


@contextlib.contextmanager
def _notices() -> Iterator[list[str]]:
    """Collects what the readers warn of, for the page, and lets each warning through once."""
    seen: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        message = one_line(record.getMessage())
        if fresh := message not in seen:
            seen.append(message)
        return fresh

    readers = (files.read_rows, find_episodes, gather, find_curves)
    with contextlib.ExitStack() as stack:
        for logger in (logging.getLogger(reader.__module__) for reader in readers):
            logger.addFilter(note)
            stack.callback(logger.removeFilter, note)
        yield seen


def _panels(groups: Sequence[Group]) -> Iterator[tuple[str, Table]]:
    """Yields a chart for each task and measure, and a table of its seeds' last points."""
    labels = list(dict.fromkeys(group.label for group in groups))
    panels = grouped(groups, lambda g: (g.task, g.curves[0].measure, g.curves[0].axis))
    for (task, measure, axis), own in panels.items():
        heads = ["Method", "Hardware", "Seed", AXES[axis], MEASURES[measure], "Minutes"]
        caption = f"{MEASURES[measure]} against {AXES[axis].lower()} on {task}"
        table = Table(one_line(task), caption, heads, 2, [_rows(group) for group in own])
        yield data_uri("image/svg+xml", curves_chart(own, labels)), table


def _rows(group: Group) -> list[list[Entry]]:
    return [
        [
            Entry(group.label),
            Entry(one_line(curve.hardware)),
            Entry(str(curve.config["seed"])),
            Entry(f"{curve.steps[-1]:,.0f}"),
            Entry(f"{curve.values[-1]:.{1 if abs(curve.values[-1]) >= 10 else 2}f}"),
            Entry(f"{curve.minutes:.1f}"),
        ]
        for curve in group.curves
    ]
