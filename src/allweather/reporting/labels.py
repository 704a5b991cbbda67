"""`labels.json`: the names under which a job's results are pooled with those of other jobs."""

from pathlib import Path
from typing import NamedTuple

from allweather.core import files
from allweather.core.bounds import check_value

FORMAT = 1


class Labels(NamedTuple):
    """The row of a table that a job belongs to, and its adapter's variant. Empty if not given."""

    method: str = ""
    adapter: str = ""


def one_line(name: object) -> str:
    r"""Returns a user's name with no character that could end a line or hide in it.

    >>> one_line("a\r\nb\x00"), one_line(None)
    ('a b', '')
    """
    text = "" if name is None else str(name)
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else " " for letter in text)
    return " ".join(text.split())


def read_labels(folder: Path) -> Labels:
    """Reads the labels beside a job's results, if there are any."""
    path = folder / "labels.json"
    if not path.is_file():
        return Labels()
    saved = files.read_json(path)
    files.check_format(path, saved.get("format"), FORMAT)
    for key in Labels._fields:
        check_value(f"In {path}, {key}", saved.get(key), str | None)
    return Labels(*(one_line(saved.get(key)) for key in Labels._fields))
