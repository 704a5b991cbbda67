"""Faults that robot benchmarks use. They name them; the definitions are ours.

LIBERO-Plus has the two blurs, and CRT the drops and the lines. The arguments are as in `vdcs`.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions.imaging import Draws, canvas_size, convolve, pixel_centres
from allweather.media.frames import Size

ZOOMS = 12
MAX_DELAY = 6


def zoom_blur(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """The mean of 12 copies, enlarged about the centre by 1 to 1 + 0.4s."""
    height, width = o.shape[-2:]
    y, x = pixel_centres((height, width), o.device)
    total = o.clone()
    for step in range(1, ZOOMS):
        shrink = 1 / (1 + 0.4 * s * step / (ZOOMS - 1)) - 1
        total += _displaced(o, (y - height / 2) * shrink, (x - width / 2) * shrink)
    return total / ZOOMS


def glass_blur(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Each px comes from up to 4s px away, through a held pane; then a blur of deviation s px."""
    scale = scale or 1.0
    down, across = (4 * s * scale * draw.held(pane, canvas_size(o, scale), o.shape[-2:])).split(
        1, 1
    )
    reach = math.ceil(3 * scale)
    x = torch.arange(-reach, reach + 1.0, device=o.device)
    bell = torch.exp(-0.5 * (torch.hypot(x, x[:, None]) / (s * scale + 1e-3)).clamp(max=8) ** 2)
    return convolve(_displaced(o, down, across), bell / bell.sum((-2, -1), keepdim=True))


def water_drops(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Held drops on the lens, of radius up to 16s px. Each shows what is about it, upside down."""
    height, width = o.shape[-2:]
    canvas = canvas_size(o, scale)
    down, across, distance = draw.held(nearest_drop, canvas, (height, width)).split(1, 1)
    depth = 1 - distance / (16 * s + 1e-6)  # 1 at a drop's centre, and 0 at its rim
    lens = _displaced(o, -2.5 * down * height / canvas[0], -2.5 * across * width / canvas[1])
    lens = (0.7 + 0.3 * (3 * depth).clamp(0, 1)) * lens + 20
    return torch.lerp(o, lens, (8 * depth).clamp(0, 1))


def scan_lines(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Rows of 1 px turn black with probability 0.5s, anew in each frame."""
    rows, height = canvas_size(o, scale)[0], o.shape[-2]
    is_lost = draw.uniform(1, rows, 1) < 0.5 * s
    return o * ~is_lost[:, :, torch.arange(height, device=o.device) * rows // height]


def latency(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Frames arrive 6s frames late, rounded, and at least one."""
    return draw.delayed(o, (MAX_DELAY * s).round().clamp(min=1), MAX_DELAY)


def pane(draw: Draws, canvas: Size, size: Size) -> Tensor:
    """Returns (B, 2, H, W) in [−1, 1], which is constant over each px of the canvas."""
    return F.interpolate(2 * draw.uniform(2, *canvas) - 1, size)


def nearest_drop(draw: Draws, canvas: Size, size: Size) -> Tensor:
    """Returns (B, 3, H, W): each pixel's offset from a drop, and its distance over that one's size.

    There are 12 drops to 84² px, of sizes from 0.4 to 1.
    """
    count = math.ceil(12 * canvas[0] * canvas[1] / 84**2)
    drops = draw.uniform(count, 3, 1, 1)
    y, x = pixel_centres(size, drops.device)
    nearest = drops.new_full((len(drops), 3, *size), torch.inf)
    for drop in drops.unbind(1):
        row, column, radius = drop.split(1, 1)
        down, across = (y / size[0] - row) * canvas[0], (x / size[1] - column) * canvas[1]
        distance = torch.hypot(down, across) / (0.4 + 0.6 * radius)
        found = torch.cat(torch.broadcast_tensors(down, across, distance), 1)
        nearest = torch.where(distance < nearest[:, 2:], found, nearest)
    return nearest


def _displaced(o: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Takes each pixel from so many pixels away. The offsets broadcast to (B, 1, H, W)."""
    height, width = o.shape[-2:]
    y, x = pixel_centres((height, width), o.device)
    source = torch.broadcast_tensors((x + across) * (2 / width) - 1, (y + down) * (2 / height) - 1)
    grid = torch.stack(source, -1)[:, 0]
    return F.grid_sample(o, grid, padding_mode="reflection", align_corners=False)
