"""Bringing pictures of many sizes to a few, as each size needs batches of its own."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from allweather.media.frames import Size

MAX_SIZES = 6
_OPTIONS = 256


def largest_size(sizes: Iterable[Size]) -> Size:
    """Returns the first of the sizes with the most pixels."""
    return max(sizes, key=math.prod)


def common_sizes(counts: Mapping[Size, int], most: int = MAX_SIZES) -> list[Size]:
    """Returns the sizes if they are few, or else those that keep most of each frame's pixels.

    >>> common_sizes({(30, 40): 5, (30, 42): 5, (40, 30): 1, (20, 20): 1}, 2)
    [(20, 20), (30, 40)]
    """
    if len(counts) <= most:
        return list(counts)
    sizes, weights = np.array(list(counts)), np.array(list(counts.values()))
    commonest = sizes[np.argsort(-weights, kind="stable")[:_OPTIONS]]
    options = np.array([sizes.min(0), *commonest])  # the first fits in all
    fits = (options[:, None] <= sizes).all(-1)
    kept = fits * options.prod(1)[:, None] / sizes.prod(1)
    chosen = [0]
    for _ in range(most - 1):
        chosen.append(int((np.maximum(kept, kept[chosen].max(0)) @ weights).argmax()))
    return [(int(height), int(width)) for height, width in options[chosen]]


def nearest_size(size: Size, sizes: Sequence[Size]) -> Size:
    """Returns the largest of `sizes` that fits in `size`, or else the smallest."""
    fitting = [other for other in sizes if other[0] <= size[0] and other[1] <= size[1]]
    return largest_size(fitting) if fitting else min(sizes, key=math.prod)


def cut_to(size: Size, target: Size) -> tuple[Size, tuple[slice, slice]]:
    """Returns the size at which a frame just covers `target`, and the middle to cut from that.

    >>> cut_to((40, 80), (20, 30))
    ((20, 40), (slice(0, 20, None), slice(5, 35, None)))
    """
    scale = max(target[0] / size[0], target[1] / size[1])
    cover = round(scale * size[0]), round(scale * size[1])
    top, left = (cover[0] - target[0]) // 2, (cover[1] - target[1]) // 2
    return cover, (slice(top, top + target[0]), slice(left, left + target[1]))
