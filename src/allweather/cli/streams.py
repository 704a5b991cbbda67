"""Standard output and error, which may have a narrow encoding, or lead to a full disk."""

import codecs
import contextlib
import io
import os
import sys
from collections.abc import Iterator

# Escapes would hide a number's sign, and push a table's columns out of line.
_PLAIN = {"×": "x", "−": "-", "–": "-", "—": "-", "²": "2", "±": "+/-", "…": "...", "→": "->"}
_PLAIN |= {"≤": "<=", "≥": ">=", "·": "*"}
_HANDLER = "allweather.plain"


@contextlib.contextmanager
def any_encoding() -> Iterator[None]:
    """Prints what the streams cannot encode as its plain form, or else as an escape."""
    codecs.register_error(_HANDLER, _plain)
    with contextlib.ExitStack() as restoring:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                restoring.callback(_restore, stream, stream.errors)
                stream.reconfigure(errors=_HANDLER)
        yield


def say_last(line: str) -> None:
    """Prints a command's last line. If that fails too, the exit status has to tell."""
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def _plain(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    character = error.object[error.start]
    return _PLAIN.get(character, ascii(character)[1:-1]), error.start + 1


def _restore(stream: io.TextIOWrapper, errors: str | None) -> None:
    try:
        stream.reconfigure(errors=errors)
    except OSError:
        # Python would try to flush it again at its exit, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
