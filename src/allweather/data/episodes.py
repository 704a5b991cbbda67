"""The episode file: HDF5, with a group for each episode and a dataset for each column."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from allweather.core.errors import InputError
from allweather.core.files import StrPath, check_format, file_hash, replacing, to_json
from allweather.data.hdf5 import Hdf5Writer, read_hdf5, write_hdf5
from allweather.media.frames import Size, resize_frames, resize_masks
from allweather.rollout.runner import Columns

FORMAT = 2  # a file whose frames have one size is of format 1
_ROWS_PER_CHUNK = 32
_BYTES_PER_CHUNK = 2**22
_NEEDED = ("frames", "actions", "rewards", "terminated")
_OPTIONAL = ("masks", "states", "distractors", "backgrounds", "audit_mode")


class Column(Protocol):
    """An array whose first axis is time, or what reads slices of one from a disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@contextlib.contextmanager
def write_episodes(
    path: Path, header: Mapping[str, Any]
) -> Iterator[Callable[[Mapping[str, Column]], None]]:
    """Yields a function that adds an episode. The file appears, whole, when the block ends.

    The header is written last, so that the caller may add to it on the way.
    """
    with _new_file(path, header) as writer:
        yield functools.partial(_add_episode, writer)


def join_episodes(path: Path, header: Mapping[str, Any], parts: Iterable[Path]) -> None:
    """Writes the episodes of several files as one, without decoding them."""
    with _new_file(path, header) as writer:
        for part in parts:
            with read_hdf5(part) as source:
                for name in source["episodes"]:
                    with writer.editing() as file:
                        source.copy(f"episodes/{name}", file, _next_name(file))


@contextlib.contextmanager
def _new_file(path: Path, header: Mapping[str, Any]) -> Iterator[Hdf5Writer]:
    with replacing(path) as scratch, write_hdf5(scratch) as writer:
        with writer.editing() as file:
            file.create_group("episodes")
        yield writer
        with writer.editing() as file:
            version = FORMAT if len(set(_frame_shapes(file))) > 1 else 1
            file.attrs["allweather"] = to_json({"format": version, **header})


def _add_episode(writer: Hdf5Writer, columns: Mapping[str, Column]) -> None:
    with writer.editing() as file:
        group = file.create_group(_next_name(file))
    for name, column in columns.items():
        length, *row = column.shape
        most = max(_BYTES_PER_CHUNK // max(math.prod(row) * column.dtype.itemsize, 1), 1)
        step = min(length, _ROWS_PER_CHUNK, most)
        options = {"chunks": (step, *row), "compression": 1}
        with writer.editing():
            if length <= most:
                group.create_dataset(name, data=column[:], **options)
                continue
            dataset = group.create_dataset(name, column.shape, column.dtype, **options)
        for start in range(0, length, step):
            with writer.editing():
                dataset[start : start + step] = column[start : start + step]


def _next_name(file: h5py.File) -> str:
    return f"episodes/{len(file['episodes']):06d}"


def _frame_shapes(file: h5py.File) -> list[tuple[int, ...]]:
    groups = file["episodes"].values()
    return [group["frames"].shape[1:] if "frames" in group else () for group in groups]


class EpisodeFile:
    """Reads an episode file.

    Attributes:
        header: What the writer recorded: the task, the scene, the provenance.
        lengths: The number of rows of each episode.
        shapes: The shape of one row of each column, in the first episode.
        frame_shapes: That of each episode's frames, which may differ in size.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"There is no episode file at {path}. `allweather collect` makes one.")
        with self._open() as file:
            self.header: dict[str, Any] = json.loads(file.attrs["allweather"])
            check_format(path, self.header.get("format"), FORMAT)
            groups = list(file["episodes"].values())
            if not groups:
                raise InputError(f"{path} holds no episode. Collect it again.")
            self.lengths = [len(next(iter(group.values()))) for group in groups]
            self.shapes = {name: column.shape[1:] for name, column in groups[0].items()}
            self.frame_shapes = _frame_shapes(file)

    def read(self, names: Sequence[str] | None = None) -> Iterator[Columns]:
        """Yields the named columns, or all, of each episode in turn."""
        with self._open() as file:
            for group in file["episodes"].values():
                yield {name: group[name][()] for name in names or group}

    def read_rows(self, episode: int, name: str, rows: slice) -> np.ndarray:
        """Returns a part of one column of one episode."""
        with self._open() as file:
            episodes = file["episodes"]
            return episodes[list(episodes)[episode]][name][rows]

    @contextlib.contextmanager
    def _open(self) -> Iterator[h5py.File]:
        try:
            with read_hdf5(self.path) as file:
                yield file
        except PermissionError:
            raise
        except (OSError, KeyError, RuntimeError):
            raise InputError(
                f"{self.path} is truncated or damaged, or is not an allweather episode file. "
                "Copy or collect it again."
            ) from None


class StoredEpisodes:
    """A file of `collect`. Its frames are those under its suite, if it was collected with one.

    Attributes:
        suite: What corrupted its frames.
        split: The share of the backgrounds that it shows, if any.
        repeat: Env steps to an agent step.
        lengths: The rows of each episode, of which `rows` is the sum.
    """

    def __init__(self, path: StrPath, task: str | None) -> None:
        self.path, self._file = Path(path), EpisodeFile(Path(path))
        header = self._file.header
        if "action_repeat" not in header or not set(_NEEDED) <= self._file.shapes.keys():
            raise InputError(
                f"{path} holds no episodes of a registered task, with their actions and rewards. "
                "`allweather collect` makes such a file."
            )
        if header["task"] != task:
            raise InputError(f"{path} holds episodes of {header['task']}, not of {task}.")
        self.suite = header.get("tuples") or "clean"
        self.split: str | None = header.get("split")
        self.repeat: int = header["action_repeat"]
        self.hash = file_hash(self.path)
        self.lengths, self.rows = self._file.lengths, sum(self._file.lengths)

    def read(self, size: Size) -> Iterator[Columns]:
        """Yields each episode, with its frames and masks scaled to `size`."""
        shown = "degraded" if "degraded" in self._file.shapes else "frames"
        names = [shown, *_NEEDED[1:], *(name for name in _OPTIONAL if name in self._file.shapes)]
        for episode in self._file.read(names):
            episode["frames"] = resize_frames(episode.pop(shown), size)
            if "masks" in episode:
                episode["masks"] = resize_masks(episode["masks"], size)
            yield episode
