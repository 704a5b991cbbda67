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

    def __init__(self, bar: bars.Progress, title: str, total: float, done: float) -> None:
        self._bar, self._title, self._total, self._done = bar, title, total, done
        self._task = bar.add_task(title, total=total, note="")
        bar.update(self._task, completed=done)
        self._note = ""
        self._last_line = time.monotonic()
        self._start = self._last_line, done

    def update(self, done: float, note: str | None = None) -> None:
        """Sets how much is done and, if given, the text beside the bar."""
        self._done, self._note = done, self._note if note is None else note
        if console.is_terminal:
            self._bar.update(self._task, completed=done, note=self._note)
        elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            line = f"{self._title}: {min(done / self._total, 1):.0%} {self._note}".rstrip()
            console.print(line + self._time_left(), soft_wrap=True)

    def _time_left(self) -> str:
        started, before = self._start
        if not before < self._done < self._total:
            return ""
        seconds = (self._last_line - started) * (self._total - self._done) / (self._done - before)
        return f" ({datetime.timedelta(seconds=round(seconds))} left)"

    def advance(self, amount: float = 1) -> None:
        """Adds to how much is done."""
        self.update(self._done + amount)


@contextlib.contextmanager
def progress(title: str, total: float, done: float = 0) -> Iterator[Progress]:
    """Shows the progress of a block of work."""
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as bar:
        yield Progress(bar, title, total, done)
