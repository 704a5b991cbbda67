"""Training batches: clean frames, corrupted afresh on the training device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.data import Frames
from allweather.adapter.model import to_unit
from allweather.adapter.recipe import Recipe
from allweather.core.frames import channels_first
from allweather.corruptions.draws import BatchDraws
from allweather.corruptions.operators import OPERATORS
from allweather.corruptions.schedule import Mode
from allweather.corruptions.suites import get_suite

CLEAN = Mode("clean", 0.0)


class Batch(NamedTuple):
    """The input and its targets: (B, 3, H, W) in [−1, 1], and a (B, 1, H, W) mask of 0 and 1."""

    x: Tensor
    clean: Tensor
    foreground: Tensor
    mask: Tensor


def training_modes(suites: Sequence[str]) -> list[Mode]:
    """Lists the modes of the suites, after `CLEAN`: an adapter must leave good frames usable."""
    modes = [mode for suite in suites for chain in get_suite(suite).chains for mode in chain.modes]
    return list(dict.fromkeys([CLEAN, *modes]))


def make_batch(
    frames: Frames, counts: dict[Mode, int], recipe: Recipe, generator: torch.Generator
) -> Batch:
    """Corrupts consecutive runs of `frames`, `counts[mode]` with each mode.

    The counts come from the host, so that nothing here waits for a GPU.
    """
    draw = BatchDraws(generator, len(frames.full))
    full, foreground, masks = (column.to(generator.device) for column in frames)
    full, foreground = (channels_first(scene).contiguous() for scene in (full, foreground))
    clean = torch.lerp(full, foreground, (draw.uniform(1, 1, 1) < recipe.foreground_share).float())
    targets = [clean, foreground, masks[:, None].float()]
    if recipe.flips:
        flip = draw.uniform(1, 1, 1) < 0.5
        targets = [torch.where(flip, image.flip(-1), image) for image in targets]
    clean, foreground, mask = targets

    corrupted = []
    for mode, part in zip(counts, clean.split(list(counts.values())), strict=True):
        if mode != CLEAN and len(part):
            draw = BatchDraws(generator, len(part))
            spread = recipe.severity_spread * (2 * draw.uniform() - 1)
            severity = (mode.severity * (1 + spread)).clamp(max=1)
            part = OPERATORS[mode.corruption](part, severity, draw, recipe.fixed_pixels)
        corrupted.append(part)
    return Batch(to_unit(torch.cat(corrupted)), to_unit(clean), to_unit(foreground), mask)


def allot(shares: Sequence[float], total: int, rng: np.random.Generator) -> list[int]:
    """Splits `total` in proportion to `shares`. Rounding at random keeps each unbiased."""
    edges = np.floor(total * np.cumsum(shares) / np.sum(shares) + rng.random()).astype(int)
    edges[-1] = total
    return np.diff(edges.clip(max=total), prepend=0).tolist()
