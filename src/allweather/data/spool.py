"""Holding the images of unfinished episodes on disk, so that their length costs no memory."""

import contextlib
import io
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

_BYTES_IN_MEMORY = 2**25


class Spool:
    """Takes images one at a time, and gives back any of one name as a column, in any thread."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._seeking = threading.Lock()
        self._kinds: dict[str, tuple[tuple[int, ...], np.dtype]] = {}

    def put(self, name: str, image: np.ndarray) -> int:
        """Stores an image, and returns its offset. All of one name have one shape and dtype."""
        kind = image.shape, image.dtype
        assert self._kinds.setdefault(name, kind) == kind
        with self._seeking:
            offset = self._file.seek(0, io.SEEK_END)
            self._file.write(image.tobytes())
        return offset

    def read(self, offset: int, size: int) -> bytes:
        with self._seeking:
            self._file.seek(offset)
            return self._file.read(size)

    def clear(self) -> None:
        self._file.truncate(0)

    def column(self, name: str, offsets: np.ndarray) -> "SpooledColumn":
        shape, dtype = self._kinds[name]
        return SpooledColumn(self, offsets, (len(offsets), *shape), dtype)


@dataclass(frozen=True)
class SpooledColumn:
    """Images in a spool, which are read when sliced."""

    spool: Spool
    offsets: np.ndarray
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        offsets = self.offsets[rows]
        images = np.empty((len(offsets), *self.shape[1:]), self.dtype)
        for image, offset in zip(images, offsets.tolist(), strict=True):
            content = self.spool.read(offset, image.nbytes)
            image[:] = np.frombuffer(content, self.dtype).reshape(image.shape)
        return images


@contextlib.contextmanager
def open_spool(folder: Path) -> Iterator[Spool]:
    """Opens a spool. What does not fit in memory goes to a file in `folder` that has no name."""
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=str(folder)) as file:
        yield Spool(file)
