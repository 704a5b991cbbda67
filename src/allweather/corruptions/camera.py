"""Five faults of real cameras. Their arguments are as in `corruptions.vdcs`."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions.imaging import Draws, canvas_size, colour, pixel_centres, uniform
from allweather.media.frames import Size, resize


def glare(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """A warm bloom of deviation 8 + 20s px around a held point, and a veil over the rest."""
    height, width = o.shape[-2:]
    down, across = draw.held(uniform, 2)
    y, x = pixel_centres((height, width), o.device)
    sigma = (8 + 20 * s) * (scale or 1)
    bloom = _bell((y - height * down) / sigma) * _bell((x - width * across) / sigma)
    a = (s * (0.15 + 1.5 * bloom)).clamp_(max=1)
    return torch.lerp(o, colour(o, 255, 248, 225), a)


def lens_dirt(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Held, out-of-focus specks of mud, of opacity up to 1.8s."""
    d = draw.held(specks, canvas_size(o, scale), o.shape[-2:])
    return torch.lerp(o, colour(o, 70, 55, 40), (1.8 * s * d).clamp_(max=1))


def exposure(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Auto-exposure that hunts: a gain of 2^(2.5s·sin), with a held period of 10 to 30 steps."""
    phase, period = draw.held(uniform, 2)
    swing = torch.sin(2 * math.pi * (phase + draw.elapsed / (10 + 20 * period)))
    return o * 2 ** (2.5 * s * swing)


def camera_shake(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """A shift of deviation 6s px each way and a roll of 6s degrees; the border is repeated."""
    height, width = o.shape[-2:]
    dx, dy, roll = (6 * s * draw.normal(3, 1, 1)).unbind(1)
    cos, sin = roll.deg2rad().cos(), roll.deg2rad().sin()
    y, x = pixel_centres((height, width), o.device)
    y, x = y - height / 2 - dy * (scale or 1), x - width / 2 - dx * (scale or 1)
    source = [(x * cos + y * sin) * (2 / width), (y * cos - x * sin) * (2 / height)]
    return F.grid_sample(o, torch.stack(source, -1), padding_mode="border", align_corners=False)


def dropped_frames(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """With probability 0.9s the last frame repeats."""
    dropped = draw.uniform(1, 1, 1) < 0.9 * s
    return o if draw.previous is None else torch.where(dropped, draw.previous, o)


def specks(draw: Draws, canvas: Size, size: Size) -> Tensor:
    """Returns (B, 1, H, W) in [0, 1]: Gaussian specks of deviation 1.5 to 7 px, 24 to 84² px."""
    count = math.ceil(24 * canvas[0] * canvas[1] / 84**2)
    down, across, radius = draw.uniform(3, 1, 1, count).unbind(1)
    y, x = pixel_centres(canvas, down.device)
    sigma = 1.5 + 5.5 * radius**2
    rows = _bell((y - canvas[0] * down) / sigma)
    columns = _bell((x[:, None] - canvas[1] * across) / sigma)
    return resize((rows @ columns.mT).clamp(max=1), size)


def _bell(z: Tensor) -> Tensor:
    return torch.exp(-0.5 * z.clamp(-8, 8) ** 2)  # further out it underflows, which is slow
