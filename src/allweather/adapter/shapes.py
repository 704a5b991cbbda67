"""Between a caller's frames, RGB or grey with any leading axes, and a restorer's RGB batch."""

import numpy as np

from allweather.core.errors import InputError
from allweather.media.frames import check_frames, to_grey


def to_rgb_batch(frames: np.ndarray) -> np.ndarray:
    """Checks RGB or grey frames, and returns them as (B, H, W, 3)."""
    if isinstance(frames, np.ndarray) and _is_grey(frames):
        frames = (frames[..., None] if frames.ndim == 2 else frames).repeat(3, -1)
    elif isinstance(frames, np.ndarray) and frames.shape[-1:] != (3,):
        raise InputError(
            "Frames must have the shape (..., H, W, 3) for RGB, or (..., H, W, 1) or (H, W) for "
            f"grey; got shape {frames.shape}. Put the channels last."
        )
    return check_frames(frames).reshape(-1, *frames.shape[-3:])


def shaped_like(frames: np.ndarray, name: str, result: np.ndarray) -> np.ndarray:
    """Gives one result for `to_rgb_batch(frames)` the axes and the channels of `frames`."""
    if name in ("mask", "confidence"):
        return result.reshape((*frames.shape[:-3], *result.shape[1:]))
    return (to_grey(result) if _is_grey(frames) else result).reshape(frames.shape)


def _is_grey(frames: np.ndarray) -> bool:
    return frames.ndim == 2 or frames.shape[-1:] == (1,)
