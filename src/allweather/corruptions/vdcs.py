"""The seven operators of VDCS (Fang et al. 2026, appendix A), but for `jpeg`.

Each takes the same arguments:
    o: (B, 3, H, W) float32 frames, 0 to 255.
    s: (B, 1, 1, 1) severities in [0, 1].
    draw: The batch's random numbers. How many are drawn never depends on `s`.
    scale: min(H, W) / 84, by which lengths grow; or None to keep the lengths and counts for 84 px.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions.draws import Draws
from allweather.corruptions.imaging import canvas_size, convolve, reflect
from allweather.media.frames import Size, resize


def rain(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """⌊500s⌋ streaks, 3 to 10 px long, at 70° to 90° from the horizontal."""
    y, x, length, angle = _shapes(o, draw, scale, count=500)
    angle = torch.deg2rad(70 + 20 * angle)
    along = torch.arange(10.0, device=o.device)[:, None]
    y, x = y + along * angle.sin(), x + along * angle.cos()
    covered = along < 3 + (8 * length).floor()
    m = _paint(s, canvas_size(o, scale), y, x, covered, torch.ones_like(length))
    return _blend(o, 255, 0.3 * resize(m, (o.shape[-2], o.shape[-1])))


def snow(o: Tensor, s: Tensor, draw: Draws, scale: float | None, largest: int = 2) -> Tensor:
    """⌊1000s⌋ discs of radius 1 to `largest` px."""
    y, x, radius, value = _shapes(o, draw, scale, count=1000)
    dy, dx, distance = _disc(o.device)
    y, x = y.floor() + dy, x.floor() + dx
    covered = distance <= 1 + (largest * radius).floor()
    m = _paint(s, canvas_size(o, scale), y, x, covered, (200 + 55 * value) / 255)
    return _blend(o, 255, 0.5 * resize(m, (o.shape[-2], o.shape[-1])))


def fine_snow(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Snow as in the authors' release, whose flakes all have a radius of 1 px."""
    return snow(o, s, draw, scale, largest=1)


def haze(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """A grey veil that thickens down the frame."""
    height = o.shape[-2]
    a = 0.7 * s * (torch.arange(height, device=o.device)[:, None] / height).sqrt()
    return _blend(o, 200, a)


def motion_blur(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """An anti-aliased line of length 5 + 20s px at a random angle, with a reflected border."""
    scale = scale or 1.0
    radius = math.ceil(12.5 * scale + 0.5)
    length = (5 + 20 * s) * scale
    angle = 2 * math.pi * draw.uniform(1, 1, 1)
    x = torch.arange(-radius, radius + 1, device=o.device)
    y = x[:, None]
    cos, sin = angle.cos(), angle.sin()
    along, across = x * cos + y * sin, y * cos - x * sin
    line = (length / 2 + 0.5 - along.abs()).clamp(0, 1) * (1 - across.abs()).clamp(min=0)
    return convolve(o, line / line.sum((-2, -1), keepdim=True))


def gaussian_noise(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Noise of deviation 25s on each pixel and channel."""
    return o + 25 * s * draw.normal(*o.shape[1:])


def low_light(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Dimmed by 0.8s, with noise of deviation 15s."""
    return (1 - 0.8 * s) * o + 15 * s * draw.normal(*o.shape[1:])


def _blend(o: Tensor, grey: float, a: Tensor) -> Tensor:
    """Returns (1 − a)·o + a·grey."""
    return torch.addcmul(grey * a, o, 1 - a)


@functools.cache
def _disc(device: torch.device) -> Tensor:
    """The row, the column and the distance, (3, 13, 1), of each pixel within 2 px of the origin."""
    points = [(y, x, math.hypot(y, x)) for y in range(-2, 3) for x in range(-2, 3)]
    return torch.tensor([p for p in points if p[2] <= 2], device=device).T[..., None]


def _shapes(o: Tensor, draw: Draws, scale: float | None, count: int) -> tuple[Tensor, ...]:
    """Draws the rows, columns and two U[0, 1) traits, each (B, 1, N), of `count` to 84² px."""
    height, width = canvas_size(o, scale)
    count = round(count * height * width / 84**2) if scale else count
    y, x, *traits = draw.uniform(4, 1, count).unbind(1)
    return y * height, x * width, *traits


def _paint(s: Tensor, size: Size, y: Tensor, x: Tensor, covered: Tensor, values: Tensor) -> Tensor:
    """Paints the first ⌊N·s⌋ of N shapes, later over earlier, and blurs them into M.

    Shapes wrap around the edges, so that every pixel is as likely to be covered.

    Args:
        s: (B, 1, 1, 1) severities.
        size: That of the result, (B, 1, H, W) in [0, 1].
        y: (B, P, N) rows of the P points that a shape may have.
        x: (B, P, N) columns of those points.
        covered: (B, P, N) bool: whether the shape has the point.
        values: (B, 1, N) brightness of each shape.
    """
    height, width = size
    batch, _, count = values.shape
    number = torch.arange(1, count + 1, device=s.device, dtype=torch.float32)
    # The margin keeps float32 from turning 500 × 0.7 into 349.
    painted = number * (number <= count * s[:, 0] + 1e-3) * covered
    y, x = y.floor(), x.floor()
    pixel = (y - height * (y / height).floor()) * width + x - width * (x / width).floor()
    topmost = s.new_zeros(batch, height * width)
    topmost.scatter_reduce_(1, pixel.long().flatten(1), painted.flatten(1), "amax")
    m = F.pad(values[:, 0], (1, 0)).gather(1, topmost.long()).view(batch, 1, height, width)
    m = reflect(m, 1)  # the 3×3 Gaussian is [1, 2, 1] / 4 along each axis
    m = m[..., :-2, :] + 2 * m[..., 1:-1, :] + m[..., 2:, :]
    return (m[..., :-2] + 2 * m[..., 1:-1] + m[..., 2:]) / 16
