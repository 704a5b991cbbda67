"""The `allweather` command. A subcommand's module is imported only when it is called."""

import importlib
import logging
import re
import shlex
import signal
import sys
from collections.abc import Sequence

from allweather.core.errors import AllweatherError, unknown
from allweather.core.provenance import COMMAND
from allweather.core.version import __version__

COMMANDS = {
    "evaluate": "Score a policy under each suite, without and with an adapter",
    "harden": "Collect frames, fit an adapter and evaluate it, in one command",
    "collect": "Record clean frames and masks for an adapter to learn from",
    "fit": "Train an adapter on collected frames or on clean footage",
    "export": "Write an adapter as an ONNX file",
    "train": "Train an agent",
    "sweep": "Run a grid of jobs from a file, here or on Slurm",
    "report": "Merge runs into one page of tables and learning curves",
    "imagine": "Draw what a world model expects beside the true frames",
    "probe": "Measure what an agent's latents know of the state and of the noise",
    "corrupt": "Corrupt a video, an image or a folder of them",
    "restore": "Repair a video, an image or a folder of them with an adapter",
    "score": "Measure how well an adapter repairs footage",
    "preview": "Draw a suite as a contact sheet or a clip",
    "doctor": "Check rendering, the device and the frame rate",
    "bench": "Measure speed and memory beside their baselines",
}
USAGE = "\n".join(
    [
        "usage: allweather COMMAND [OPTIONS]\n",
        "Break a pixel policy repeatably, measure the damage, and mend it.\n",
        *(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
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
    command = COMMAND.set(shlex.join(["allweather", *args]))
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if args[0] not in COMMANDS:
            raise unknown("command", args[0], COMMANDS)
        return importlib.import_module(f"allweather.cli.{args[0]}").run(args[1:]) or 0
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
        COMMAND.reset(command)
        logger.removeHandler(notices)
        logger.propagate = True
