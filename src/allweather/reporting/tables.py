"""Tables as text, which pages, Markdown, LaTeX and the terminal each draw."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

MISSING = "–"

Key = TypeVar("Key")
Item = TypeVar("Item")


class Entry(NamedTuple):
    """A cell.

    Attributes:
        note: What stands small under its text.
        share: The recovery that colours it.
        row_class: A CSS class for its row.
    """

    text: str
    note: str = ""
    share: float | None = None
    row_class: str = ""


@dataclass(frozen=True)
class Table:
    """Groups of rows, whose first `labels` columns name the row, and whose others hold numbers."""

    title: str
    caption: str
    heads: Sequence[str]
    labels: int
    groups: Sequence[Sequence[Sequence[Entry]]]

    @classmethod
    def of(
        cls,
        heads: Sequence[str],
        rows: Iterable[Iterable[str | Entry]],
        labels: int = 1,
        title: str = "",
        caption: str = "",
    ) -> "Table":
        """Returns a table of one group."""
        cells = [[c if isinstance(c, Entry) else Entry(c) for c in row] for row in rows]
        return cls(title, caption, heads, labels, [cells])

    @property
    def rows(self) -> list[Sequence[Entry]]:
        return [row for group in self.groups for row in group]

    @property
    def width(self) -> int:
        """The characters that a line takes, with two between columns and no notes."""
        columns = zip(map(Entry, self.heads), *self.rows, strict=True)
        return sum(2 + max(len(cell.text) for cell in column) for column in columns)


@dataclass(frozen=True)
class Section:
    """Tables under one heading, after a list of what a reader must know."""

    title: str
    notes: Sequence[str]
    tables: Sequence[Table]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups items in the order in which they come."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
