"""`allweather corrupt`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.core.errors import AllweatherError
from allweather.media.sidecar import record_path
from allweather.workflows.corrupt_files import corrupt_files
from allweather.workflows.map_files import Outcome

FAILURES_NAMED = 10


def run(argv: Sequence[str]) -> None:
    positional = {"source": "IN", "out": "OUT"}
    show(corrupt_files(**parse(corrupt_files, argv, command="corrupt", positional=positional)))


def show(outcome: Outcome) -> None:
    """Prints what was done, and raises if any file failed."""
    frames = _count(outcome.frames, "frame")
    if len(outcome.written) == 1:
        print(f"Saved {outcome.written[0]} ({frames}) and {record_path(outcome.written[0])}.")
    elif outcome.written:
        print(f"Saved {len(outcome.written)} files ({frames}), each with a .jsonl record.")
    if outcome.kept:
        print(f"Kept {_count(len(outcome.kept), 'file')} from an earlier run.")
    if failed := list(map(str, outcome.failed)):
        names = ", ".join(failed[:FAILURES_NAMED] + ["..."] * (len(failed) > FAILURES_NAMED))
        raise AllweatherError(f"{_count(len(failed), 'file')} failed, as told above: {names}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
