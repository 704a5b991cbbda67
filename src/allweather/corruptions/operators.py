"""The registry of operators, and `corrupt`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from allweather.core.errors import check_choice, check_range
from allweather.core.frames import check_frames, to_frames, to_tensor
from allweather.core.seeds import derive_seed
from allweather.corruptions import vdcs
from allweather.corruptions.draws import Draws, StreamDraws
from allweather.corruptions.jpeg import jpeg

_PIXELS_PER_BATCH = 2**19


@dataclass(frozen=True)
class Operator:
    """One kind of corruption.

    Attributes:
        formula: Its function, with the arguments that `corruptions.vdcs` describes.
        base: Its usual severity.
    """

    formula: Callable[[Tensor, Tensor, Draws, float | None], Tensor]
    base: float

    def __call__(
        self, o: Tensor, severity: Tensor, draw: Draws, fixed_pixels: bool = False
    ) -> Tensor:
        """Corrupts (B, 3, H, W) float frames, 0 to 255, at (B,) severities, and rounds them."""
        s = severity.view(-1, 1, 1, 1)
        x = self.formula(o, s, draw, None if fixed_pixels else min(o.shape[-2:]) / 84)
        # Blur and JPEG would change a frame even at 0.
        return torch.lerp(o, x, s.sign()).round_().clamp_(0, 255)


OPERATORS = {
    "rain": Operator(vdcs.rain, 0.6),
    "snow": Operator(vdcs.snow, 0.6),
    "haze": Operator(vdcs.haze, 0.6),
    "motion_blur": Operator(vdcs.motion_blur, 0.35),
    "gaussian_noise": Operator(vdcs.gaussian_noise, 0.5),
    "low_light": Operator(vdcs.low_light, 0.7),
    "jpeg": Operator(jpeg, 0.7),
}


def get_operator(name: str) -> Operator:
    """Looks an operator up. An unknown name lists the nearest ones."""
    check_choice("corruption", name, OPERATORS)
    return OPERATORS[name]


def apply_operator(
    operator: Operator, frames: np.ndarray, severity: float, seeds: list[int], fixed_pixels: bool
) -> np.ndarray:
    """Corrupts (B, H, W, 3) uint8 frames, each with the random numbers of its own seed."""
    with torch.inference_mode():
        o = to_tensor(frames)
        severities = torch.full((len(o),), severity)
        return to_frames(operator(o, severities, StreamDraws(seeds), fixed_pixels))


def corrupt(
    frames: np.ndarray,
    corruption: str,
    severity: float | None = None,
    seed: int | None = None,
    *,
    fixed_pixels: bool = False,
) -> np.ndarray:
    """Applies one operator to independent frames. `Stream` is the form for a sequence.

    Args:
        frames: (..., H, W, 3) uint8, with sides from 8 to 8192. They are left unchanged.
        corruption: rain, snow, haze, motion_blur, gaussian_noise, low_light or jpeg.
        severity: From 0, which changes nothing, to 1. The default is the operator's base.
        seed: With a frame's place in the array, fixes its noise. The default is fresh noise.
        fixed_pixels: Keeps lengths and counts as at 84 px instead of scaling them to the frame.

    Returns:
        New frames of the same shape and dtype.

    >>> black = np.zeros((84, 84, 3), np.uint8)
    >>> corrupt(black, "haze", severity=1.0)[21, 0].tolist()  # 200 × 0.7 × √(21/84)
    [70, 70, 70]
    """
    operator = get_operator(corruption)
    severity = check_range("severity", operator.base if severity is None else severity, 0, 1)
    height, width = check_frames(frames).shape[-3:-1]
    seed = int(np.random.default_rng().integers(2**63)) if seed is None else seed
    flat = frames.reshape(-1, height, width, 3)
    seeds = [derive_seed(seed, "frame", index) for index in range(len(flat))]
    result = np.empty(flat.shape, np.uint8)
    batch = max(_PIXELS_PER_BATCH // (height * width), 1)
    for start in range(0, len(flat), batch):
        part = slice(start, start + batch)
        result[part] = apply_operator(operator, flat[part], severity, seeds[part], fixed_pixels)
    return result.reshape(frames.shape)
