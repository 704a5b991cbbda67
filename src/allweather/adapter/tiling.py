"""Restoring a frame of any size, in tiles, without losing its detail.

Rain, haze and blur grow with the frame, so an adapter knows them only at its working size. A larger
frame x is repaired there, and takes the enlarged correction:

    result = x + up(adapter(down(x)) − down(x))
"""

import itertools
from typing import NamedTuple

import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.core.errors import check_int, check_range
from allweather.media.frames import MAX_SIDE, MIN_SIDE, resize, to_frames, to_tensor
from allweather.media.recordings import shrunk

TILE = 768
BLEND = 32


class Restored(NamedTuple):
    """An (H, W, 3) uint8 frame, and the adapter's confidence in it if it has one."""

    pixels: np.ndarray
    confidence: float | None


class Restorer:
    """Applies an adapter to (H, W, 3) uint8 frames, and keeps their size and their detail.

    Args:
        adapter: Its `restored` output is used.
        scale: It runs on the frame scaled by this. The default brings the short side down to its
            working size, and is 1 if it has none.
        tile: The side of a tile, without its margin.
    """

    def __init__(self, adapter: Adapter, scale: float | None = None, tile: int = TILE) -> None:
        self.scale = scale if scale is None else check_range("scale", scale, 0.001, 1)
        self.tile = check_int("tile", tile, BLEND, MAX_SIDE)
        self._side = min(adapter.size) if adapter.size else None
        self._adapter = adapter.native()

    def __call__(self, frame: np.ndarray) -> Restored:
        """Restores a frame."""
        size = frame.shape[0], frame.shape[1]
        side = max(round(self.scale * min(size)), MIN_SIDE) if self.scale else self._side
        small = shrunk(size, side)
        if small == size:
            return self._tiled(frame)
        x = to_tensor(frame[None])
        reduced = to_frames(resize(x, small))
        pixels, confidence = self._tiled(reduced[0])
        correction = resize(to_tensor(pixels[None]) - to_tensor(reduced), size)
        return Restored(to_frames(x.add_(correction))[0], confidence)

    def _tiled(self, frame: np.ndarray) -> Restored:
        """Equals one pass over the frame, unless the router chooses differently among tiles."""
        stride, reach = self._adapter.stride, self._adapter.reach
        rows, columns = (_windows(side, self.tile, stride, reach) for side in frame.shape[:2])
        total = np.zeros(frame.shape, np.float32)
        confidences, areas = [], []
        for (down, by_row), (across, by_column) in itertools.product(rows, columns):
            weight = np.outer(by_row, by_column)
            outputs = self._adapter.outputs(frame[down, across])
            total[down, across] += weight[..., None] * outputs.restored
            if outputs.confidence is not None:
                confidences.append(float(outputs.confidence))
                areas.append(weight.sum())
        confidence = float(np.average(confidences, weights=areas)) if areas else None
        return Restored(total.round(out=total).astype(np.uint8), confidence)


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
