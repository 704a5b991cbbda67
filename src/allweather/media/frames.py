"""Checking frames, and the one place where they change layout.

Shapes use B for batch, T for time, and C, H, W for an image. Outside the package frames are
NumPy arrays, (..., H, W, 3) uint8. Inside, they are tensors, (B, 3, H, W).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from allweather.core.errors import InputError, check_int

Size = tuple[int, int]

MIN_SIDE = 8
MAX_SIDE = 8192
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def check_frames(frames: object) -> np.ndarray:
    """Returns `frames` if it is a (..., H, W, 3) uint8 array of a size that we take."""
    expected = "Frames must be a NumPy array of shape (..., H, W, 3) and dtype uint8"
    if not isinstance(frames, np.ndarray):
        raise InputError(f"{expected}; got {type(frames).__name__}. Convert with np.asarray.")
    if frames.ndim < 3 or frames.shape[-1] != 3:
        raise InputError(
            f"{expected}; got shape {frames.shape}. Put the channels last, and convert to RGB."
        )
    if frames.dtype != np.uint8:
        raise InputError(f"{expected}; got {frames.dtype}. Scale to 0..255 and convert.")
    check_size(frames.shape[-3:-1])
    return frames


def check_size(size: int | Sequence[int], largest: int = MAX_SIDE) -> Size:
    """Returns (H, W) from a side or from a pair."""
    sides = list(size) if isinstance(size, Sequence) and not isinstance(size, str) else [size]
    if len(sides) not in (1, 2):
        raise InputError(f"The frame size must be one side or (H, W); got {size!r}.")
    checked = [check_int("Each side of a frame", side, MIN_SIDE, largest) for side in sides]
    return checked[0], checked[-1]


def to_tensor(frames: np.ndarray, device: torch.device | None = None) -> Tensor:
    """Copies (B, H, W, C) uint8 frames into a (B, C, H, W) float32 tensor, 0 to 255."""
    return torch.from_numpy(np.array(frames.transpose(0, 3, 1, 2), order="C")).to(device).float()


def channels_first(frames: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Converts a (B, H, W, C) tensor into (B, C, H, W) floats, with channels-last memory."""
    return frames.permute(0, 3, 1, 2).to(dtype)


def to_frames(x: Tensor, reuse: bool = False) -> np.ndarray:
    """Rounds and clips a (B, C, H, W) tensor, 0 to 255, into (B, H, W, C) uint8 frames.

    With `reuse` it may overwrite `x`, which saves a copy.
    """
    planes = (x.round_() if reuse else x.round()).clamp_(0, 255).cpu().numpy().astype(np.uint8)
    return np.stack(list(planes.swapaxes(0, 1)), axis=-1)  # quicker than transposing


def to_grey(frames: np.ndarray) -> np.ndarray:
    """Converts (..., 3) uint8 RGB into (..., 1) uint8 luma."""
    return np.rint(frames @ LUMA).astype(np.uint8)[..., None]


def resize_frames(frames: np.ndarray, size: Size) -> np.ndarray:
    """Scales (B, H, W, C) uint8 frames. Those that have the size already are not copied."""
    return frames if frames.shape[1:3] == size else to_frames(resize(to_tensor(frames), size))


def resize_masks(masks: np.ndarray, size: Size) -> np.ndarray:
    """Scales (B, H, W) bool masks. A pixel is foreground if more than half of it is."""
    return (resize(to_tensor(masks[..., None]), size)[:, 0] > 0.5).numpy()


def resize(x: Tensor, size: Size) -> Tensor:
    """Scales a (B, C, H, W) float tensor bilinearly, averaging where it shrinks."""
    if x.shape[-2:] == size:
        return x
    shrinks = size[0] < x.shape[-2] or size[1] < x.shape[-1]
    return torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=shrinks)
