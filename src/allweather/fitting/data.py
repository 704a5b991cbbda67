"""Clean frames for fitting, split by episode."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from allweather.core.errors import InputError
from allweather.core.machine import check_fits
from allweather.core.seeds import derive_rng
from allweather.data.episodes import EpisodeFile
from allweather.media.frames import Size

# The columns of an episode file that are read, in the order of the fields of `Frames`.
COLUMNS = ("frames", "foreground", "masks", "degraded")
VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class DataSpec:
    """What a fit must know of an episode file, which may be still to be collected."""

    size: Size
    has_masks: bool
    task: str | None = None

    @classmethod
    def of(cls, file: EpisodeFile) -> "DataSpec":
        return cls(file.shapes["frames"][:2], "masks" in file.shapes, file.header.get("task"))


class Frames(NamedTuple):
    """N frames, with what is known of them.

    Attributes:
        full: (N, H, W, 3) uint8, uncorrupted.
        foreground: (N, H, W, 3) uint8, their foreground on black. None means `full` times `masks`.
        masks: (N, H, W) bool. Without them only the repair is learnt.
        degraded: (N, H, W, 3) uint8: fixed inputs, in place of corrupting `full` afresh.
        tasks: (N,): the place of each frame's task in `task_names`.
        ahead: (N,): how many frames follow each in its episode.
    """

    full: Tensor
    foreground: Tensor | None = None
    masks: Tensor | None = None
    degraded: Tensor | None = None
    tasks: Tensor | None = None
    ahead: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Frames":
        """Applies `function` to each column that is there."""
        return Frames._make(None if column is None else function(column) for column in self)

    def take(self, rows: Tensor) -> "Frames":
        rows = rows.to(self.full.device, non_blocking=True)
        return self.map(lambda column: column[rows])

    def nearest(self, device: torch.device) -> "Frames":
        """Moves the frames to a GPU if they take under half of its free memory."""
        size = sum(column.nbytes for column in self if column is not None)
        if device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] / 2:
            return self.map(lambda column: column.to(device))
        return self


def open_files(paths: Sequence[Path]) -> list[EpisodeFile]:
    """Opens episode files and checks that an adapter can learn from them together."""
    files = [EpisodeFile(path) for path in paths]
    for file in files:
        shape = file.shapes.get("frames", ())
        if len(shape) != 3 or shape[-1] != 3:
            raise InputError(f"{file.path} has no frames in RGB. Use `allweather collect`.")
        if len(set(_groups(file))) < 2:
            raise InputError(
                f"{file.path} holds one episode, and validation needs a second. Collect more."
            )
        if _contents(file) != _contents(files[0]):
            raise InputError(
                f"{file.path} holds {_contents(file)}, and {files[0].path} holds "
                f"{_contents(files[0])}. Collect them in the same way, or fit them apart."
            )
    rows = sum(sum(file.lengths) for file in files)
    size = sum(sum(f.lengths) * math.prod(f.shapes[name]) for f in files for name in _columns(f))
    check_fits(f"These {rows} frames", size, "Fit on fewer.")
    return files


def task_names(files: Sequence[EpisodeFile]) -> list[str]:
    return sorted({file.header["task"] for file in files if file.header.get("task")})


def load_split(files: Sequence[EpisodeFile], seed: int) -> tuple[Frames, Frames]:
    """Returns the training and the validation frames. A tenth of each file's episodes validate."""
    held = np.concatenate([_held_out(file, seed, number) for number, file in enumerate(files)])
    lengths = np.concatenate([file.lengths for file in files])
    parts = [_empty(int(lengths[held == side].sum()), files[0]) for side in (False, True)]
    filled, names = [0, 0], task_names(files)
    episodes = ((file, episode) for file in files for episode in file.read(_columns(file)))
    for (file, episode), side, length in zip(episodes, map(int, held), lengths, strict=True):
        rows, task = slice(filled[side], filled[side] + length), file.header.get("task")
        for name, array in episode.items():
            column = parts[side][name][rows]
            if array.shape != column.shape or (name != "masks" and array.dtype != np.uint8):
                raise InputError(
                    f"An episode of {file.path} has {name} of shape {array.shape} and dtype "
                    f"{array.dtype}, where its frames call for {tuple(column.shape)} and "
                    f"{'bool' if name == 'masks' else 'uint8'}. Collect it again."
                )
            column[:] = torch.from_numpy(array)
        parts[side]["tasks"][rows] = names.index(task) if task else 0
        filled[side] += length
    train, validation = (Frames(p["frames"], *map(p.get, (*COLUMNS[1:], "tasks"))) for p in parts)
    return train, validation


def _columns(file: EpisodeFile) -> list[str]:
    return [name for name in COLUMNS if name in file.shapes]


def _contents(file: EpisodeFile) -> str:
    return f"{', '.join(_columns(file))} of shape {file.shapes['frames']}"


def _groups(file: EpisodeFile) -> list[int]:
    """Stored episodes with one number, such as two cameras' views, stay on one side."""
    return file.header.get("groups") or list(range(len(file.lengths)))


def _held_out(file: EpisodeFile, seed: int, number: int) -> np.ndarray:
    if file.header.get("held_out"):
        return np.isin(np.arange(len(file.lengths)), file.header["held_out"])
    groups, members = np.unique(_groups(file), return_inverse=True)
    order = derive_rng(seed, "split", number).permutation(len(groups))
    return (order < max(round(VALIDATION_SHARE * len(order)), 1))[members]


def _empty(rows: int, file: EpisodeFile) -> dict[str, Tensor]:
    shape = rows, *file.shapes["frames"]
    columns = {name: torch.empty(shape, dtype=torch.uint8) for name in _columns(file)}
    if "masks" in columns:
        columns["masks"] = torch.empty(shape[:-1], dtype=torch.bool)
    return columns | {"tasks": torch.empty(rows, dtype=torch.long)}
