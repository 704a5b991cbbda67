"""Cutting a frame into candidate segments, following the chosen ones, and labelling them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array, csgraph

from allweather.core.errors import InputError
from allweather.rollout.runner import Info

Tracker = Callable[[np.ndarray], np.ndarray]

NESTED_SHARE = 0.95
# In grey levels, on the channel that differs most: between neighbours, and from a segment's colour.
MAX_STEP, MAX_DRIFT = 24, 70
REACH = 0.125  # of the frame's side, from one frame to the next
MIN_PIXELS = 4


def candidates(masks: Any, size: tuple[int, ...], areas: tuple[int, int], count: int) -> np.ndarray:
    """Returns (count, H, W): the largest masks of an allowed area in no other, then blanks."""
    masks = np.asarray(masks, bool) if len(masks) else np.zeros((0, *size), bool)
    if masks.shape[1:] != size:
        raise InputError(
            f"A segmenter must return (N, {size[0]}, {size[1]}) masks; got {masks.shape}."
        )
    pixels = masks.sum((1, 2))
    kept = np.zeros((count, *size), bool)
    filled = 0
    for number in np.argsort(-pixels, kind="stable"):
        is_nested = (kept & masks[number]).sum((1, 2)).max() > NESTED_SHARE * pixels[number]
        if filled < count and areas[0] <= pixels[number] <= areas[1] and not is_nested:
            kept[filled] = masks[number]
            filled += 1
    return kept


def colour_segments(frame: np.ndarray) -> np.ndarray:
    """The cheap segmenter: regions in which neighbouring pixels have nearly one colour."""
    colours = frame.astype(int)
    numbers = np.arange(colours[..., 0].size).reshape(frame.shape[:2])
    across, down = (np.abs(np.diff(colours, axis=axis)).max(2) <= MAX_STEP for axis in (1, 0))
    starts = np.concatenate([numbers[:, :-1][across], numbers[:-1][down]])
    ends = np.concatenate([numbers[:, 1:][across], numbers[1:][down]])
    graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(numbers.size,) * 2)
    regions = csgraph.connected_components(graph, directed=False)[1]
    large = np.flatnonzero(np.bincount(regions) >= MIN_PIXELS)
    return regions.reshape(numbers.shape) == large[:, None, None]


def track_colours(frame: np.ndarray, masks: np.ndarray) -> Tracker:
    """Follows each mask by the pixels of its colour nearby. A hidden one is looked for in place."""
    colours = [frame[mask].mean(0) for mask in masks]
    masks = masks.copy()
    window = 2 * max(round(REACH * min(frame.shape[:2])), 1) + 1

    def follow(frame: np.ndarray) -> np.ndarray:
        union = np.zeros(frame.shape[:2], bool)
        for mask, colour in zip(masks, colours, strict=True):
            found = ndimage.maximum_filter(mask, window) & (
                np.abs(frame - colour).max(2) <= MAX_DRIFT
            )
            union |= found
            if found.any():
                mask[:] = found
        return union

    return follow


def oracle_labels(frame: np.ndarray, masks: np.ndarray, info: Info) -> np.ndarray:
    """Whether half of each segment lies in the simulator's mask. The paper asks a VLM instead."""
    return 2 * (masks & info["mask"].astype(bool)).sum((1, 2)) >= masks.sum((1, 2))
