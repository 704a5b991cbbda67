"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import datetime
import time
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False)

SECONDS_BETWEEN_LINES = 15.0


class Progress:
    """The handle that `progress` yields."""

    def __init__(self, bar: bars.Progress, title: str, total: float, completed: float) -> None:
        self._bar = bar
        self._title = title
        self._total = total
        self._completed = completed
        self._note = ""
        self._task = bar.add_task(title, total=total, note="")
        bar.update(self._task, completed=completed)
        self._last_line = time.monotonic()
        self._start = self._last_line, completed

    def update(self, completed: float, note: str | None = None) -> None:
        """Sets how much is completed and, if given, the text beside the bar."""
        self._completed = completed
        if note is not None:
            self._note = note
        if console.is_terminal:
            self._bar.update(self._task, completed=completed, note=self._note)
        elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            line = f"{self._title}: {min(completed / self._total, 1):.0%} {self._note}".rstrip()
            console.print(line + self._time_left(), soft_wrap=True)

    def _time_left(self) -> str:
        started, before = self._start
        if not before < self._completed < self._total:
            return ""
        pace = (self._last_line - started) / (self._completed - before)
        seconds = round(pace * (self._total - self._completed))
        return f" ({datetime.timedelta(seconds=seconds)} left)"

    def advance(self, amount: float = 1) -> None:
        """Adds to how much is completed."""
        self.update(self._completed + amount)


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
    )
    with bar if console.is_terminal else contextlib.nullcontext():
        yield Progress(bar, title, total, completed)
