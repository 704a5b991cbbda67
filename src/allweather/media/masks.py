"""Reading masks that users drew: white on black, labels of any depth, or an alpha channel."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from allweather.media import depth
from allweather.media.clips import clip_files
from allweather.media.images import is_image, read_pages
from allweather.media.video import open_video

_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "WEBP")
_LOSSY_BLACK = 63  # over a codec's ringing, and under the darkest colour of DAVIS's palette


def read_masks(clip: Path) -> Iterator[np.ndarray]:
    """Yields the masks of a video or a frame folder, upright, as (H, W) bool."""
    for path in clip_files(clip):
        if is_image(path):
            yield from read_pages(path, _from_image)
            continue
        with open_video(path, alpha=True) as footage:
            yield from (_from_rgba(frame.pixels, _LOSSY_BLACK) for frame in footage.frames)


def _from_image(image: Any) -> np.ndarray:
    is_deep = depth.is_deep(image)
    rgba = np.array(ImageOps.exif_transpose(image).convert("RGBA"))
    if is_deep:  # a half, as floats may be probabilities
        rgba[..., :3] = depth.stored_values(image) > 0.5
    return _from_rgba(rgba, _LOSSY_BLACK if image.format in _LOSSY_FORMATS else 0)


def _from_rgba(rgba: np.ndarray, black: int) -> np.ndarray:
    alpha = rgba[..., 3]
    visible, drawn = alpha > alpha.max() // 2, rgba[..., :3].max(-1) > black
    # Where most of the picture is black that shows, the alpha channel only marks what is unknown.
    is_on_black = visible.all() or (drawn.any() and (visible & ~drawn).mean() > 0.5)
    return visible & drawn if is_on_black else visible
