"""Tables on standard output."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int | None = None
) -> None:
    """Prints text as text, never as markup. Columns from `numbers_from` on align right."""
    first = len(columns) if numbers_from is None else numbers_from
    heads = [
        Column(name, justify="right", no_wrap=True) if i >= first else Column(name, overflow="fold")
        for i, name in enumerate(columns)
    ]
    table = Table(*heads, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(table)
