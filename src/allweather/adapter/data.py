"""Clean frames for fitting, split by episode."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from allweather.core.errors import InputError
from allweather.core.memory import check_fits
from allweather.core.seeds import derive_rng
from allweather.rollout.episodes import EpisodeFile

COLUMNS = ("frames", "foreground", "masks")
VALIDATION_SHARE = 0.1


class Frames(NamedTuple):
    """N uncorrupted frames: (N, H, W, 3) uint8 in each scene, and (N, H, W) bool masks."""

    full: Tensor
    foreground: Tensor
    masks: Tensor

    def take(self, rows: Tensor) -> "Frames":
        """Returns the frames at `rows`."""
        rows = rows.to(self.full.device, non_blocking=True)
        return Frames(*(column[rows] for column in self))


def open_files(paths: Sequence[Path]) -> list[EpisodeFile]:
    """Opens episode files and checks that an adapter can learn from them together."""
    if not paths:
        raise InputError("Give at least one episode file. `allweather collect` makes one.")
    files = [EpisodeFile(path) for path in paths]
    for file in files:
        missing = [name for name in COLUMNS if name not in file.shapes]
        if missing:
            raise InputError(f"{file.path} has no {missing[0]}. Use `allweather collect`.")
        if len(file.lengths) < 2:
            raise InputError(
                f"{file.path} holds one episode, and validation needs a second. Collect more."
            )
        if file.shapes["frames"] != files[0].shapes["frames"]:
            raise InputError(
                f"{file.path} has frames of shape {file.shapes['frames']} and {files[0].path} of "
                f"{files[0].shapes['frames']}. Collect them at one size."
            )
    height, width = files[0].shapes["masks"]
    rows = sum(sum(file.lengths) for file in files)
    check_fits(f"These {rows} frames", 7 * rows * height * width, "Fit on fewer.")
    return files


def load_split(files: Sequence[EpisodeFile], seed: int) -> tuple[Frames, Frames]:
    """Returns the training and the validation frames. A tenth of each file's episodes validate."""
    held = []
    for number, file in enumerate(files):
        order = derive_rng(seed, "split", number).permutation(len(file.lengths))
        held += list(order < max(round(VALIDATION_SHARE * len(order)), 1))
    lengths = np.concatenate([file.lengths for file in files])
    parts = [_empty(int(lengths[np.equal(held, side)].sum()), files[0]) for side in (False, True)]
    filled = [0, 0]
    episodes = (episode for file in files for episode in file.read(COLUMNS))
    for episode, side, length in zip(episodes, map(int, held), lengths, strict=True):
        for column, name in zip(parts[side], COLUMNS, strict=True):
            column[filled[side] : filled[side] + length] = torch.from_numpy(episode[name])
        filled[side] += length
    return parts[0], parts[1]


def _empty(rows: int, file: EpisodeFile) -> Frames:
    height, width = file.shapes["masks"]
    full, foreground = torch.empty((2, rows, height, width, 3), dtype=torch.uint8)
    return Frames(full, foreground, torch.empty((rows, height, width), dtype=torch.bool))
