"""`report`: one page from many runs."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.runs import REPORT
from allweather.reporting.comparison import formats
from allweather.reporting.comparison.episodes import find_episodes, find_files, one_line
from allweather.reporting.comparison.lines import gather
from allweather.reporting.comparison.methods import improvement_sections, paper_tables
from allweather.reporting.comparison.names import split_environments
from allweather.reporting.comparison.published import published_sections
from allweather.reporting.comparison.tables import our_sections
from allweather.reporting.curves import curve_panels, find_curves, group_curves
from allweather.reporting.pages import write_page
from allweather.reporting.probes import find_probes, probe_sections
from allweather.reporting.step_times import step_time_sections
from allweather.workflows.command import command
from allweather.workflows.sweep.jobs import UNFINISHED

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    sources: Sequence[Path]
    out: Path
    compare: Sequence[str]


def resolve(
    runs: StrPath | Sequence[StrPath], out: StrPath = "report", *, compare: Sequence[str] = ()
) -> Plan:
    """Merges runs into one page of scores, learning curves and the papers' figures beside them.

    Args:
        runs: Folders of `evaluate`, `harden`, `train` or `probe`, finished or not; folders above
            them; or .jsonl files of episodes. Up to 512 MiB of episodes are read.
        out: The folder for report.html, and for its tables as CSV, Markdown and LaTeX. Earlier
            files from this command are replaced, and no others.
        compare: Two methods, as the tables name them, for the probability that the first is the
            better. By default each suite's leader is compared with every other.

    Returns:
        The page.
    """
    sources = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not sources:
        raise InputError("Name at least one run folder.")
    for source in sources:
        if not source.is_dir() and not (source.is_file() and source.suffix.lower() == ".jsonl"):
            raise InputError(
                f"There is no folder or .jsonl file {source}. Give run folders, one above them, or "
                "files of episodes."
            )
    if compare and (isinstance(compare, str) or len({*compare}) != 2 or len(compare) != 2):
        raise InputError(f"`compare` takes the names of two methods; got {compare!r}.")
    _check_ours(Path(out, REPORT))
    return Plan(sources, Path(out), compare)


def run(plan: Plan) -> Path:
    sources, folder = plan.sources, plan.out
    folders = [source for source in sources if source.is_dir()]
    with _notices() as notices:
        _note_unfinished_sweeps(folders)
        episodes = find_episodes(sources)
        lines = gather(episodes)
        groups, probes = group_curves(find_curves(folders)), find_probes(folders)
    if not (lines or groups or probes):
        raise InputError(
            f"No training run under {', '.join(map(str, sources))} has logged a return yet, and "
            "there is no finished episode or probe. Give what `allweather evaluate`, `train`, "
            "`probe` or `sweep` wrote."
        )
    sections = [*our_sections(lines), *improvement_sections(lines, plan.compare)]
    sections += [*published_sections(lines), *step_time_sections(episodes), *probe_sections(probes)]
    with files.locked_folder(folder):
        for name in formats.FIRST_LINES if lines or probes else ():
            _check_ours(folder / name)
        texts = {
            "tables.csv": lines and formats.our_csv(lines),
            "published.csv": formats.published_csv(lines),
            "tables.md": sections and formats.markdown(sections),
            "tables.tex": sections and formats.latex(sections),
            "paper.tex": lines and paper_tables(lines),
        }
        beside = {name: text for name, text in texts.items() if text}
        for name in texts:
            if name in beside:
                files.write_text(folder / name, beside[name])
            elif _is_ours(folder / name):  # it would pass for a table of this page
                (folder / name).unlink()
        page = write_page(
            folder,
            "comparison/page.html.jinja",
            mark=formats.MARK,
            legend=formats.LEGEND if lines else "",
            beside=beside,
            notices=notices,
            sections=sections,
            panels=list(curve_panels(groups)),
        )
    log.info("Saved %s%s.", page, f", with {', '.join(beside)} beside it" if beside else "")
    return page


report = command(resolve, run)


def _note_unfinished_sweeps(folders: Sequence[Path]) -> None:
    for mark in (mark for folder in folders for mark in find_files(folder, UNFINISHED)):
        log.warning(
            "The sweep in %s is unfinished, so methods or seeds may be missing.", mark.parent
        )


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**10).decode("utf-8-sig", "replace")
    if path.name == REPORT:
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

    readers = (run, files.read_rows, find_episodes, split_environments, gather, find_curves)
    with contextlib.ExitStack() as stack:
        for logger in (logging.getLogger(reader.__module__) for reader in readers):
            logger.addFilter(note)
            stack.callback(logger.removeFilter, note)
        yield seen
