"""The `allweather` command."""

import contextlib
import gc
import logging
import os
import re
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import NoReturn

from allweather.cli.commands import COMMANDS
from allweather.cli.streams import lenient_streams, say_last
from allweather.core import interrupts
from allweather.core.errors import AllweatherError, check_choice
from allweather.core.files import is_full_disk
from allweather.core.machine import gc_paused
from allweather.core.provenance import COMMAND, __version__

USAGE = "\n".join(
    [
        "usage: allweather COMMAND [OPTIONS]\n",
        "Break a pixel policy repeatably, measure the damage, and mend it.\n",
        *(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items()),
        "\n`allweather COMMAND --help` lists a command's options.",
    ]
)
_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory")


class _Notices(logging.Handler):
    """Prints the library's log above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status.

    That is 0; 1 after a failed check such as `--fail-under`; 2 after an error; 130 after Ctrl-C or
    SIGTERM.
    """
    args = list(sys.argv[1:] if argv is None else argv)
    with lenient_streams():
        try:
            with interrupts.stoppable():
                status = _run(args, owns_process=argv is None)
                print(end="", flush=True)
            return status
        except (Exception, KeyboardInterrupt) as error:
            if (interrupt := interrupts.find_interrupt(error)) is not None:
                say_last(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]))
                return interrupts.STATUS
            if (message := _describe(error)) is None:
                raise
            say_last(f"Error: {message}")
            return 2


def _run(args: list[str], owns_process: bool) -> int:
    if not args or args[0] in ("-h", "--help", "--version"):
        print(f"allweather {__version__}" if args[:1] == ["--version"] else USAGE)
        return 0
    check_choice("command", args[0], COMMANDS)
    command = COMMANDS[args[0]]
    with _recorded(args):
        # What is imported here lives to the end. Searching it for garbage would cost seconds.
        with gc_paused():
            call = command.parse(args)
            if owns_process:
                gc.freeze()
        with _no_early_exit():
            return command.show(call()) or 0


@contextlib.contextmanager
def _recorded(args: list[str]) -> Iterator[None]:
    """Prints the library's log, and has the files that are written name this command."""
    logger, notices = logging.getLogger("allweather"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    logger.propagate = False
    token = COMMAND.set(shlex.join(["allweather", *args]))
    try:
        yield
    finally:
        COMMAND.reset(token)
        logger.removeHandler(notices)
        logger.propagate = True


@contextlib.contextmanager
def _no_early_exit() -> Iterator[None]:
    """Makes an error of an exit in users' code, whose status would pass for the command's."""
    exit_now, process = os._exit, os.getpid()
    message = "called {}, so the command did not finish. Make it return instead."

    def exit_with_error(status: int) -> NoReturn:
        if os.getpid() == process and status != interrupts.STATUS:
            say_last(f"Error: Some code {message.format('os._exit()')}")
            status = 2
        exit_now(status)

    os._exit = exit_with_error
    try:
        yield
    except SystemExit as stop:
        last = traceback.extract_tb(stop.__traceback__)[-1]
        place = f"Line {last.lineno} of {last.filename}"
        raise AllweatherError(f"{place} {message.format('sys.exit()')}") from stop
    finally:
        os._exit = exit_now


def _describe(error: BaseException) -> str | None:
    """Returns the line that tells of an error, or None for a bug, which keeps its traceback."""
    if isinstance(error, OSError) and is_full_disk(error):
        what = f"{error.filename or 'The output'} cannot be written: {error.strerror}."
        return " ".join([what, "Make room, and run it again.", *getattr(error, "__notes__", [])])
    if isinstance(error, AllweatherError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    ):
        return "Out of memory. Use a smaller batch, frame or network."
    return None
