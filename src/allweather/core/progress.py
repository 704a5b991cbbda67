"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import datetime
import math
import time
from collections.abc import Iterator
from typing import Any

from rich import progress as bars
from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False)

SECONDS_BETWEEN_LINES = 15.0


class Progress:
    """The handle that `progress` yields."""

    def __init__(self, bar: bars.Progress) -> None:
        self._bar = bar
        (self._task,) = bar.tasks
        self._last_line = time.monotonic()

    def update(self, completed: float, note: str | None = None) -> None:
        """Sets how much is completed and, if given, the text beside the bar."""
        self._show(note, completed=completed)

    def advance(self, amount: float = 1, note: str | None = None) -> None:
        """Adds to how much is completed. Threads may call it at once."""
        self._show(note, advance=amount)

    def _show(self, note: str | None, **change: Any) -> None:
        task = self._task
        note = task.fields["note"] if note is None else note
        self._bar.update(task.id, note=note, **change)
        if not console.is_terminal and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            line = f"{task.description}: {task.percentage:.0f}% {note}".rstrip()
            if task.time_remaining:
                line += f" ({datetime.timedelta(seconds=task.time_remaining)} left)"
            console.print(line, soft_wrap=True)


@contextlib.contextmanager
def progress(title: str, total: float, completed: float = 0) -> Iterator[Progress]:
    """Shows the progress of a block of work."""
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=math.inf,
    )
    bar.add_task(title, total=total, completed=completed, note="")  # type: ignore[arg-type]
    with bar if console.is_terminal else contextlib.nullcontext():
        yield Progress(bar)
