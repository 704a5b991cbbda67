"""The `allweather` command."""

import logging
import re
import shlex
import signal
import sys
from collections.abc import Sequence

from allweather.cli.commands import COMMANDS
from allweather.core.errors import AllweatherError, check_choice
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


def _was_interrupted(error: BaseException | None) -> bool:
    """Numba, which robosuite uses, wraps a Ctrl-C that lands in its code in a SystemError."""
    while isinstance(error, SystemError):
        error = error.__cause__
    return isinstance(error, KeyboardInterrupt)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status.

    That is 0; 1 after a failed check such as `--fail-under`; 2 after an error; 130 after Ctrl-C.
    """
    args = list(sys.argv[1:] if argv is None else argv)
    if not args or args[0] in ("-h", "--help", "--version"):
        print(f"allweather {__version__}" if args[:1] == ["--version"] else USAGE)
        return 0
    logger, notices = logging.getLogger("allweather"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    logger.propagate = False
    token = COMMAND.set(shlex.join(["allweather", *args]))
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        check_choice("command", args[0], COMMANDS)
        command = COMMANDS[args[0]]
        call = command.parse(args)
        return command.show(call()) or 0
    except (AllweatherError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        print("Error: Out of memory. Use a smaller batch, frame or network.", file=sys.stderr)
        return 2
    except (KeyboardInterrupt, SystemError) as interrupt:
        if not _was_interrupted(interrupt):
            raise
        print(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]), file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        COMMAND.reset(token)
        logger.removeHandler(notices)
        logger.propagate = True
