"""Restoring a frame of any size, in tiles, without losing its detail.

Rain, haze and blur grow with the frame, so ACO-MoE knows them only at its working size. A frame
x of another size is repaired there, and takes the correction and the mask m scaled back:

    restored = x + up(adapter(down(x)) − down(x))        foreground = restored · up(m)

A Mender takes each frame as it is, unless a scale is asked for.
"""

import itertools
import logging
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.backends.base import Restorer, Results, State
from allweather.media.frames import MIN_SIDE, Size, resize

log = logging.getLogger(__name__)

TILE = 768
BLEND = 32


@dataclass
class Rescaled:
    """A restorer that takes frames of any size.

    Attributes:
        inner: What repairs them. A frame of its working size is never cut into tiles.
        scale: It runs on frames scaled by this. The default brings their short side to that of
            its working size, and is 1 if it has none.
        tile: The side of a tile, without its margin.
        quiet: Whether the user already knows that frames are scaled.
    """

    inner: Restorer
    scale: float | None = None
    tile: int = TILE
    quiet: bool = False

    def working_size(self, size: Size) -> Size:
        """(H, W) at which frames of `size` are repaired."""
        traits = self.inner.traits
        if traits.size and traits.fixed_size:
            return traits.size
        side = min(size if traits.any_size else traits.size or size)
        if self.scale:
            side = max(round(self.scale * min(size)), MIN_SIDE)
        factor = side / min(size)
        return round(size[0] * factor), round(size[1] * factor)

    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        size = frames.shape[2], frames.shape[3]
        if (working := self.working_size(size)) == size:
            return self._tiled(frames, state, is_first, names)
        if not self.quiet:
            self.quiet = True
            message = "The adapter works at %d×%d, so frames of %d×%d are scaled to that and back."
            log.warning(message, *working, *size)
        needed = {"restored"} | ({"mask", "confidence"} & {*names})
        if {"foreground", "masked"} & {*names}:
            needed.add("mask")
        scaled = resize(frames, working).round()
        results, state = self._tiled(scaled, state, is_first, needed)
        correction = resize(results["restored"] - scaled, size)
        results["restored"] = (frames + correction).round_().clamp_(0, 255)
        if "mask" in results:
            results["mask"] = resize(results["mask"], size)
        for name, image in (("foreground", results["restored"]), ("masked", frames)):
            if name in names:
                results[name] = (image * results["mask"]).round_()
        return {name: results[name] for name in names}, state

    def _tiled(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        """Equals one pass over the frames, unless the router chooses differently among tiles."""
        traits = self.inner.traits
        if traits.any_size or max(frames.shape[2:]) <= self.tile or frames.shape[2:] == traits.size:
            return self.inner.step(frames, state, is_first, names)
        stride, reach = traits.stride, traits.reach
        rows, columns = (_windows(side, self.tile, stride, reach) for side in frames.shape[2:])
        per_tile = len(state) // (len(rows) * len(columns))
        totals: Results = {}
        next_state: State = ()
        for (down, by_row), (across, by_column) in itertools.product(rows, columns):
            weight = torch.from_numpy(np.outer(by_row, by_column)).to(frames.device)
            tile = frames[..., down, across].contiguous()
            tile_state = state[len(next_state) :][:per_tile]
            results, tile_state = self.inner.step(tile, tile_state, is_first, names)
            next_state += tile_state
            for name, result in results.items():
                if name == "confidence":
                    share = weight.sum() / frames.shape[2:].numel()
                    totals[name] = totals.get(name, 0) + share * result
                    continue
                if name not in totals:
                    totals[name] = result.new_zeros(*result.shape[:2], *frames.shape[2:])
                totals[name][..., down, across] += weight * result
        for name in totals.keys() - {"mask", "confidence"}:
            totals[name].round_()
        return totals, next_state


def _windows(length: int, tile: int, stride: int, reach: int) -> list[tuple[slice, np.ndarray]]:
    """Covers an axis with windows, each with weights. The weights sum to 1 at every pixel.

    A window starts on the grid of the adapter's pooling, and has no weight within `reach` of a
    cut, so each pixel that counts is computed as it would be in the whole frame.
    """
    margin = _round_up(reach + BLEND // 2, stride)
    count = max(-(-(length - 2 * margin) // tile), 1)
    step = _round_up(max(-(-length // count), BLEND), stride)
    windows = []
    for start in range(0, length, step):
        stop = start + step
        centres = np.arange(max(start - margin, 0), min(stop + margin, length)) + 0.5
        rise = ((centres - start) / BLEND + 0.5).clip(0, 1) if start else np.ones_like(centres)
        fall = ((centres - stop) / BLEND + 0.5).clip(0, 1) if stop < length else 0
        window = slice(int(centres[0]), int(centres[-1]) + 1)
        windows.append((window, (rise - fall).astype(np.float32)))
    return windows


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
