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
def lenient_streams() -> Iterator[None]:
    """Prints what the streams cannot encode as its plain form, or else as an escape.

    What a full disk or a closed pipe has not taken by the end of the block is dropped. Python
    would try it again at its exit, and change the status.
    """
    codecs.register_error(_HANDLER, _plain)
    streams = [s for s in (sys.stdout, sys.stderr) if isinstance(s, io.TextIOWrapper)]
    for stream in streams:
        with contextlib.suppress(OSError):
            stream.reconfigure(errors=_HANDLER)
    try:
        yield
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say_last(line: str) -> None:
    """Prints a command's last line. If that fails too, the exit status has to tell."""
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def _plain(error: UnicodeError) -> tuple[str | bytes, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    character = error.object[error.start]
    if "\udc80" <= character <= "\udcff" and sys.getfilesystemencoding() == "ascii":
        return os.fsencode(character), error.start + 1  # a byte of a file's name
    return _PLAIN.get(character, ascii(character)[1:-1]), error.start + 1
