"""The record beside an output of `corrupt` or `restore`: JSON lines, a row for each frame."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from allweather.core import files, interrupts
from allweather.workflows.file_plan import record_path

FORMAT = 1


def first_row(output: Path) -> dict[str, Any] | None:
    """Returns the first row of an output's record, or None if it has none that we wrote."""
    return read_first_row(record_path(output))


def read_first_row(path: Path) -> dict[str, Any] | None:
    """Returns the first row of the record at `path`, or None if we did not write one there."""
    try:
        with path.open("rb") as file:
            row = json.loads(file.readline(2**16))
    except (OSError, ValueError):
        return None
    if not isinstance(row, dict) or not {"format", "frame", "source_hash"} <= row.keys():
        return None
    files.check_format(path, row["format"], FORMAT)
    return row


@contextlib.contextmanager
def recording(output: Path) -> Iterator[tuple[Path, Callable[[Mapping[str, Any]], object]]]:
    """Yields a scratch path for `output` and a function that adds a row to its record.

    Both files appear only once both are whole. A kill between the two leaves a state from which
    the same command carries on, and never an output beside the record of another: a new output
    follows its record, and one that replaces another goes ahead of it.
    """
    record = record_path(output)
    first, second = (output, record) if output.exists() else (record, output)
    with (
        contextlib.ExitStack() as swapping,
        files.replacing(second) as later,
        files.replacing(first) as sooner,
    ):
        scratch = {first: sooner, second: later}
        with scratch[record].open("w", encoding="utf-8") as rows:
            yield (
                scratch[output],
                lambda row: rows.write(files.to_json({"format": FORMAT, **row}) + "\n"),
            )
        for path in scratch.values():
            files.sync(path)
        swapping.enter_context(interrupts.deferred())
        interrupts.check()
        record.unlink(missing_ok=True)
