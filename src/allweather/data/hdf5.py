"""Opening HDF5 files through Python's own, so that HDF5 takes no lock and sees no write fail.

Its locks fail on some cluster file systems, and after a failed write it crashes the process.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py

from allweather.core.interrupts import deferred


@contextlib.contextmanager
def read_hdf5(path: Path) -> Iterator[h5py.File]:
    """Opens a file to read."""
    with path.open("rb", buffering=0) as raw, h5py.File(raw, "r") as file:
        yield file


@contextlib.contextmanager
def write_hdf5(path: Path) -> Iterator["Hdf5Writer"]:
    """Makes a new file."""
    with _UnfailingFile(path, "w+") as raw, contextlib.ExitStack() as closing:
        with deferred():
            writer = closing.enter_context(contextlib.closing(Hdf5Writer(raw)))
        yield writer


class Hdf5Writer:
    """A file that is changed in short steps, each inside `editing`."""

    def __init__(self, raw: "_UnfailingFile") -> None:
        self._raw = raw
        # Without a cache of chunks, dropping a dataset writes nothing.
        self._file = h5py.File(raw, "w", rdcc_nbytes=0)

    @contextlib.contextmanager
    def editing(self) -> Iterator[h5py.File]:
        """Yields the file. A failed write, or an interrupt, is raised when the block is over."""
        with deferred():
            try:
                yield self._file
            finally:
                error, self._raw.error = self._raw.error, None
                if error:
                    raise error

    def close(self) -> None:
        with self.editing() as file:
            file.close()


class _UnfailingFile(io.FileIO):
    """Keeps its first error to itself, and changes nothing after that."""

    error: OSError | None = None
    _failed = False

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        while rest and not self._failed:
            rest = rest[self._attempt(super().write, rest) :]
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        return 0 if self._failed else self._attempt(super().truncate, size)

    def _attempt(self, change: Callable[[Any], int], argument: Any) -> int:
        try:
            return change(argument)
        except OSError as error:
            self.error = error
            self._failed = True
            return 0
