"""The record beside a processed video or image: JSON lines, a row for each frame."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from allweather.core.files import check_format, replacing, to_json

FORMAT = 1


def record_path(output: Path) -> Path:
    """Returns where the record of an output lies: `wet.mp4.jsonl` for `wet.mp4`."""
    return output.with_name(f"{output.name}.jsonl")


def first_row(output: Path) -> dict[str, Any] | None:
    """Returns the first row of an output's record, or None if it has none that we wrote."""
    path = record_path(output)
    try:
        with path.open("rb") as file:
            row = json.loads(file.readline(2**16))
    except (OSError, ValueError):
        return None
    if not isinstance(row, dict) or not {"format", "frame", "source_hash"} <= row.keys():
        return None
    check_format(path, row["format"], FORMAT)
    return row


@contextlib.contextmanager
def recording(output: Path) -> Iterator[tuple[Path, Callable[[Mapping[str, Any]], object]]]:
    """Yields a scratch path for `output` and a function that adds a row to its record.

    Both files appear only if the block finishes. The old output goes first and the new one comes
    last, so that an output never lies beside the record of another.
    """
    with replacing(output) as scratch, replacing(record_path(output)) as rows:
        with rows.open("w", encoding="utf-8") as file:
            yield scratch, lambda row: file.write(to_json({"format": FORMAT, **row}) + "\n")
        output.unlink(missing_ok=True)
