"""The episode file: HDF5, with a group for each episode and a dataset for each column."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py

from allweather.core.errors import InputError
from allweather.core.files import StrPath, check_format, file_hash, replacing, to_json
from allweather.media.frames import Size, resize_frames, resize_masks
from allweather.rollout.runner import Columns

FORMAT = 1
_ROWS_PER_CHUNK = 32
_NEEDED = ("frames", "actions", "rewards", "terminated")
_OPTIONAL = ("masks", "states", "distractors", "backgrounds", "audit_mode")


@contextlib.contextmanager
def write_episodes(path: Path, header: Mapping[str, Any]) -> Iterator[Callable[[Columns], None]]:
    """Yields a function that adds an episode. The file appears, whole, when the block ends.

    The header is written last, so that the caller may add to it on the way.
    """
    with replacing(path) as scratch, h5py.File(scratch, "w") as file:
        episodes = file.create_group("episodes")

        def add(columns: Columns) -> None:
            # Named last, so that an interrupted episode is not part of the file.
            group = file.create_group(None)
            for name, array in columns.items():
                chunks = (min(len(array), _ROWS_PER_CHUNK), *array.shape[1:])
                group.create_dataset(name, data=array, chunks=chunks, compression=1)
            episodes[f"{len(episodes):06d}"] = group

        yield add
        file.attrs["allweather"] = to_json({"format": FORMAT, **header})


class EpisodeFile:
    """Reads an episode file.

    Attributes:
        header: What the writer recorded: the task, the scene, the provenance.
        lengths: The number of rows of each episode.
        shapes: The shape of one row of each column.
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

    def read(self, names: Sequence[str] | None = None) -> Iterator[Columns]:
        """Yields the named columns, or all, of each episode in turn."""
        with self._open() as file:
            for group in file["episodes"].values():
                yield {name: group[name][()] for name in names or group}

    @contextlib.contextmanager
    def _open(self) -> Iterator[h5py.File]:
        try:
            with h5py.File(self.path, "r") as file:
                yield file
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
