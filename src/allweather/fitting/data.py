"""Clean frames for fitting, split by episode."""

import collections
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
from allweather.fitting.sizes import largest_size
from allweather.media.frames import Size, resize_frames, resize_masks
from allweather.rollout.runner import Columns

IMAGES = ("frames", "foreground", "masks", "degraded")
NUMBERS = ("tasks", "ahead", "cameras", "steps")
VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class DataSpec:
    """What a fit must know of an episode file, which may be still to be collected.

    Attributes:
        size: That of its largest frames.
    """

    size: Size
    has_masks: bool
    task: str | None = None

    @classmethod
    def of(cls, *files: EpisodeFile) -> "DataSpec":
        """Describes files that `open_files` took together. The task is the first one's."""
        size = largest_size((shape[0], shape[1]) for file in files for shape in file.frame_shapes)
        return cls(size, "masks" in files[0].shapes, files[0].header.get("task"))


class Frames(NamedTuple):
    """N frames of one size, with what is known of them.

    Attributes:
        full: (N, H, W, 3) uint8, uncorrupted.
        foreground: (N, H, W, 3) uint8, their foreground on black. None means `full` times `masks`.
        masks: (N, H, W) bool. Without them only the repair is learnt.
        degraded: (N, H, W, 3) uint8: fixed inputs, in place of corrupting `full` afresh.
        tasks: (N,): the place of each frame's task in `task_names`.
        ahead: (N,): how many frames follow each in its episode.
        actions: (N, A) float32: the action that led to each frame, if all files have the same kind.
        cameras: (N,): the place of each frame's camera in its file's `cameras`.
        steps: (N,): a number that the frames of one step share, whatever their camera.
    """

    full: Tensor
    foreground: Tensor | None = None
    masks: Tensor | None = None
    degraded: Tensor | None = None
    tasks: Tensor | None = None
    ahead: Tensor | None = None
    actions: Tensor | None = None
    cameras: Tensor | None = None
    steps: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Frames":
        """Applies `function` to each column that is there."""
        return Frames._make(None if column is None else function(column) for column in self)

    def take(self, rows: Tensor) -> "Frames":
        rows = rows.to(self.full.device, non_blocking=True)
        return self.map(lambda column: column[rows])

    def rows_of(self, camera: int, steps: Tensor) -> Tensor:
        """Returns where a camera's frames of those steps lie. It must be among these cameras."""
        assert self.cameras is not None
        assert self.steps is not None
        rows = (self.cameras == camera).nonzero()[:, 0]
        return rows[torch.searchsorted(self.steps[rows], steps.to(rows.device))]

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
        if any(len(shape) != 3 or shape[-1] != 3 for shape in file.frame_shapes):
            raise InputError(f"{file.path} has no frames in RGB. Use `allweather collect`.")
        if len(set(_groups(file))) < 2:
            raise InputError(
                f"{file.path} holds one episode, and validation needs a second. Collect more."
            )
        if _images(file) != _images(files[0]):
            raise InputError(
                f"{file.path} holds {', '.join(_images(file))}, and {files[0].path} holds "
                f"{', '.join(_images(files[0]))}. Collect them in the same way, or fit them apart."
            )
    _check_memory(files, _views(files, 0))
    return files


def task_names(files: Sequence[EpisodeFile]) -> list[str]:
    return sorted({file.header["task"] for file in files if file.header.get("task")})


def load_by_size(files: Sequence[EpisodeFile], seed: int) -> tuple[list[Frames], list[Frames]]:
    """Returns the training and the validation frames, a `Frames` for each size, largest first.

    A tenth of each file's episodes validate.
    """
    return _load(files, _views(files, seed))


def load_split(files: Sequence[EpisodeFile], seed: int) -> tuple[Frames, Frames]:
    """Returns the same split as `load_by_size`, with all frames scaled to the largest size."""
    views = _views(files, seed)
    size = largest_size(view.size for view in views)
    views = [view._replace(size=size) for view in views]
    _check_memory(files, views)
    (train,), (validation,) = _load(files, views)
    return train, validation


class _View(NamedTuple):
    """A stored episode, as one camera saw it."""

    length: int
    size: Size
    is_held_out: bool
    task: int
    camera: int
    first_step: int


def _views(files: Sequence[EpisodeFile], seed: int) -> list[_View]:
    views, names, steps = [], task_names(files), 0
    for number, file in enumerate(files):
        task = names.index(file.header["task"]) if file.header.get("task") else 0
        first_steps: dict[int, int] = {}
        cameras: collections.Counter[int] = collections.Counter()
        held = _held_out(file, seed, number).tolist()
        stored = zip(file.lengths, file.frame_shapes, held, _groups(file), strict=True)
        for length, shape, is_held_out, group in stored:
            if group not in first_steps:
                first_steps[group] = steps
                steps += length
            size = shape[0], shape[1]
            views.append(_View(length, size, is_held_out, task, cameras[group], first_steps[group]))
            cameras[group] += 1
    return views


def _load(
    files: Sequence[EpisodeFile], views: Sequence[_View]
) -> tuple[list[Frames], list[Frames]]:
    shapes = {file.shapes.get("actions") for file in files}
    action_shape = shapes.pop() if len(shapes) == 1 else None
    names = _images(files[0]) + ([] if action_shape is None else ["actions"])
    totals: collections.Counter[tuple[bool, Size]] = collections.Counter()
    for view in views:
        totals[view.is_held_out, view.size] += view.length
    parts = {key: _empty(rows, key[1], names, action_shape) for key, rows in totals.items()}
    filled = dict.fromkeys(parts, 0)
    episodes = ((file, episode) for file in files for episode in file.read(names))
    for (file, episode), view in zip(episodes, views, strict=True):
        key = view.is_held_out, view.size
        for name, array in _columns(file, episode, view).items():
            parts[key][name][filled[key] : filled[key] + view.length] = torch.from_numpy(array)
        filled[key] += view.length
    sides: tuple[list[Frames], list[Frames]] = [], []
    for is_held_out, size in sorted(parts, key=lambda key: (-math.prod(key[1]), key[1])):
        columns = parts[is_held_out, size]
        sides[is_held_out].append(Frames(columns.pop("frames"), **columns))
    return sides


def _columns(file: EpisodeFile, episode: Columns, view: _View) -> Columns:
    """Checks an episode's images, scales them to the view's size, and adds what else is known."""
    time = np.arange(view.length)
    columns: Columns = {
        "tasks": np.full(view.length, view.task),
        "ahead": view.length - 1 - time,
        "cameras": np.full(view.length, view.camera),
        "steps": view.first_step + time,
    }
    if "actions" in episode:
        columns["actions"] = episode["actions"].reshape(view.length, -1).astype(np.float32)
    for name in _images(file):
        array, is_mask = episode[name], name == "masks"
        shape = view.length, *episode["frames"].shape[1 : 3 if is_mask else 4]
        if array.shape != shape or not (is_mask or array.dtype == np.uint8):
            raise InputError(
                f"An episode of {file.path} has {name} of shape {array.shape} and dtype "
                f"{array.dtype}, where its frames call for {shape} and "
                f"{'bool' if is_mask else 'uint8'}. Collect it again."
            )
        if shape[1:3] != view.size:  # a frame at a time, as floats take much memory
            resize = resize_masks if is_mask else resize_frames
            array = np.concatenate([resize(image[None], view.size) for image in array])
        columns[name] = array
    return columns


def _empty(
    rows: int, size: Size, names: Sequence[str], action_shape: tuple[int, ...] | None
) -> dict[str, Tensor]:
    columns = {name: torch.empty(rows, dtype=torch.long) for name in NUMBERS}
    for name in names:
        if name == "actions":
            columns[name] = torch.empty(rows, math.prod(action_shape or ()))
        elif name == "masks":
            columns[name] = torch.empty(rows, *size, dtype=torch.bool)
        else:
            columns[name] = torch.empty(rows, *size, 3, dtype=torch.uint8)
    return columns


def _check_memory(files: Sequence[EpisodeFile], views: Sequence[_View]) -> None:
    names = {name for file in files for name in _images(file)}
    channels = sum(1 if name == "masks" else 3 for name in names)
    pixels = sum(view.length * math.prod(view.size) for view in views)
    rows = sum(view.length for view in views)
    check_fits(f"These {rows} frames", channels * pixels, "Fit on fewer.")


def _images(file: EpisodeFile) -> list[str]:
    return [name for name in IMAGES if name in file.shapes]


def _groups(file: EpisodeFile) -> list[int]:
    """Stored episodes with one number, such as two cameras' views, stay on one side."""
    return file.header.get("groups") or list(range(len(file.lengths)))


def _held_out(file: EpisodeFile, seed: int, number: int) -> np.ndarray:
    if file.header.get("held_out"):
        return np.isin(np.arange(len(file.lengths)), file.header["held_out"])
    groups, members = np.unique(_groups(file), return_inverse=True)
    order = derive_rng(seed, "split", number).permutation(len(groups))
    return (order < max(round(VALIDATION_SHARE * len(order)), 1))[members]
