"""A run folder: its config, its log and its lock."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.formats import FORMAT, implied_settings, upgrade_settings

REPORT = "report.html"
SUPERSEDED = ".superseded"


class RunFolder:
    """The folder of one run. The same command may open it again, to carry on; no other may."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"

    def log(self, row: Mapping[str, Any]) -> None:
        """Appends a row to `metrics.jsonl`."""
        files.append_row(self.metrics, row)

    def logged(self) -> list[dict[str, Any]]:
        """Reads the rows of `metrics.jsonl`."""
        return files.read_rows(self.metrics)

    def rewind(self, rows: int) -> None:
        """Drops the rows logged after a checkpoint, which a resumed run would repeat."""
        files.write_rows(self.metrics, self.logged()[:rows])


@contextlib.contextmanager
def open_run(
    path: files.StrPath,
    command: str,
    config: Mapping[str, Any],
    provenance: Mapping[str, Any],
    outputs: Sequence[str] = (),
    config_name: str = "config.json",
    resumable: bool = True,
) -> Iterator[RunFolder]:
    """Makes and locks a run folder, or opens it again if it holds the same command and config.

    Args:
        path: The folder.
        command: The name of the command that runs in it.
        config: The settings that a resumed run must share.
        provenance: What else to record when the run starts.
        outputs: Files that the command writes. A new run is refused if one exists.
        config_name: Lets a command keep its config beside that of one which it runs.
        resumable: Whether to tell a user who interrupts it that the same command carries on.
    """
    folder = Path(path)
    config_path = folder / config_name
    record = {"job": command, "config": config, "provenance": provenance}
    record = json.loads(files.to_json(record))
    with files.locked_folder(folder):
        taken = [name for name in outputs if (folder / name).exists()]
        if taken and not config_path.exists():
            raise InputError(
                f"{folder} holds {taken[0]} from other work. Choose another output folder."
            )
        if config_path.exists():
            check_same(config_path, command, config)
        else:
            files.write_json(config_path, {"format": FORMAT, **record})
        try:
            yield RunFolder(folder)
        except KeyboardInterrupt as interrupt:
            advice = "; the same command carries on" if resumable else ""
            # The outermost run has the last word.
            interrupt.__notes__ = [f"Finished work is in {folder}{advice}."]
            raise


def set_aside(folder: Path, names: Iterable[str]) -> Path:
    """Moves those of the named files that exist, in order, to a new folder that no report reads."""
    numbered = (folder / SUPERSEDED / str(number) for number in itertools.count(1))
    kept = next(path for path in numbered if not path.exists())
    files.make_folder(kept)
    for name in names:
        if (folder / name).exists():
            (folder / name).rename(kept / name)
    return kept


def check_same(path: Path, command: str, config: Mapping[str, Any]) -> None:
    """Refuses a run's config file that holds another command or other settings."""
    saved = files.read_json(path)
    files.check_format(path, saved.get("format"), FORMAT)
    old = {"job": saved.get("job"), **upgrade_settings(saved.get("config", {}))}
    if saved["format"] == 1:
        old = implied_settings(old, old.get("agent")) | old
    new = {"job": command, **json.loads(files.to_json(config))}
    # A setting that the saved run lacks was added by a later release, and is no change.
    changes = [
        f"{key} was {old[key]!r}, now {value!r}"
        for key, value in new.items()
        if old.get(key, value) != value
    ]
    if changes:
        raise InputError(
            f"{path.parent} holds a run with other settings ({'; '.join(changes)}). "
            "Repeat those settings to carry on, or choose another output folder."
        )
