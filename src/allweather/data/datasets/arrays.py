"""Frames in HDF5: as arrays, or as the bytes of one picture file in each row."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from allweather.data.datasets.base import reading
from allweather.data.hdf5 import Hdf5Writer, read_hdf5, write_hdf5

BYTES = h5py.vlen_dtype(np.uint8)
# Nearly lossless, since the usual JPEG would smooth away the noise that was just added.
_PICTURES: dict[str, dict[str, int]] = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "PNG": {"compress_level": 1},
}


def decode_picture(data: Any, shape: tuple[int, ...]) -> np.ndarray:
    with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP", "TIFF")) as picture:
        return np.array(picture).reshape(shape)


def encode_picture(row: np.ndarray, kind: str) -> np.ndarray:
    """Returns the bytes of a "JPEG" or a "PNG" file."""
    data = io.BytesIO()
    Image.fromarray(row.squeeze()).save(data, kind, **_PICTURES[kind])
    return np.frombuffer(data.getvalue(), np.uint8)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    """Opens a dataset's file to read, and names it if it is damaged."""
    with reading(path), read_hdf5(path) as file:
        yield file


def stored_rows(path: Path, name: str, rows: Iterable[int]) -> Iterator[Any]:
    """Yields rows one at a time, from a file that is open only meanwhile."""
    with opened(path) as file:
        column = file[name]
        for row in rows:
            yield column[row]


def write_columns(
    path: Path, rows: Iterable[np.ndarray], columns: Mapping[str, range], **options: Any
) -> None:
    """Writes a part. Each column takes its range of the rows, and `create_dataset`'s options."""
    with write_hdf5(path) as writer:
        for number, row in enumerate(rows):
            with writer.editing() as file:
                for name, taken in columns.items():
                    if number == taken.start:
                        _create(file, name, len(taken), row, options)
                    if number in taken:
                        file[name][number - taken.start] = row


def _create(file: h5py.File, name: str, length: int, row: np.ndarray, options: Any) -> None:
    if row.ndim == 1:
        file.create_dataset(name, (length,), BYTES)
    else:
        shape = length, *row.shape
        file.create_dataset(name, shape, row.dtype, chunks=(1, *row.shape), **options)


def copy_replacing(source: Path, target: Path, parts: Iterable[Path]) -> None:
    """Copies a file, but takes the datasets that the parts hold from those."""
    replaced: dict[str, Path] = {}
    for part in parts:
        names: list[str] = []
        with read_hdf5(part) as file:
            file.visit(names.append)
            replaced |= {f"/{n}": part for n in names if isinstance(file[n], h5py.Dataset)}
    with opened(source) as file, write_hdf5(target) as writer:
        _copy_group(file, writer, replaced)


def _copy_group(group: h5py.Group, writer: Hdf5Writer, replaced: Mapping[str, Path]) -> None:
    with writer.editing() as file:
        copy = file.require_group(group.name)
        _copy_attributes(group, copy)
    for key in group:
        name, link = f"{group.name.rstrip('/')}/{key}", group.get(key, getlink=True)
        if name in replaced:
            with read_hdf5(replaced[name]) as part, writer.editing():
                part.copy(name, copy, key)
                _copy_attributes(group[key], copy[key])
        elif not isinstance(link, h5py.HardLink):
            with writer.editing():
                copy[key] = link
        elif isinstance(group[key], h5py.Group):
            _copy_group(group[key], writer, replaced)
        else:
            with writer.editing():
                group.copy(key, copy, key)


def _copy_attributes(source: h5py.HLObject, target: h5py.HLObject) -> None:
    for key, value in source.attrs.items():
        target.attrs.create(key, value, dtype=source.attrs.get_id(key).dtype)
