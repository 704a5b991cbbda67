"""The six operators that the ACO-MoE paper holds out. It names them; the definitions are ours.

No shipped adapter is trained or tuned on them. Their arguments are as in `corruptions.vdcs`.
"""

import math

import torch
from torch import Tensor

from allweather.corruptions.imaging import (
    Draws,
    canvas_size,
    colour,
    convolve,
    fractal_noise,
    pixel_centres,
    uniform,
)
from allweather.media.frames import Size, resize


def defocus_blur(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """A disc kernel of radius 8s px, whose edge fades over 1 px; reflected border."""
    scale = scale or 1.0
    reach = math.ceil(8 * scale)
    x = torch.arange(-reach, reach + 1.0, device=o.device)
    disc = (8 * s * scale + 0.5 - torch.hypot(x, x[:, None])).clamp(0, 1)
    return convolve(o, disc / disc.sum((-2, -1), keepdim=True))


def frost(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """(1 − 0.35s)·o + 0.7s·F, where F is a held texture of ice crystals."""
    f = draw.held(crystals, canvas_size(o, scale), o.shape[-2:])
    return torch.addcmul(0.7 * s * f, o, 1 - 0.35 * s)


def occlusion_patch(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """A mid-grey square of side 42s px, at a held place wholly inside the frame."""
    height, width = o.shape[-2:]
    side = (42 * s * (scale or 1)).round().clamp(max=min(height, width))
    down, across = draw.held(uniform, 2)
    y, x = pixel_centres((height, width), o.device)
    y, x = y - (down * (height - side + 1)).floor(), x - (across * (width - side + 1)).floor()
    return o.masked_fill(((y > 0) & (y < side)) & ((x > 0) & (x < side)), 128)


def saturation(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """HSV saturation times 1 + 4s, clipped. Hue and value stay."""
    value = o.amax(1, keepdim=True)
    chroma = value - o.amin(1, keepdim=True)
    # Each channel's distance below the value is proportional to the saturation, chroma / value.
    return torch.lerp(value, o, torch.minimum(1 + 4 * s, value / chroma.clamp(min=1e-6)))


def shadow(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """A held half-plane through the central half of the frame, darkened by 1 − 0.8s."""
    return o * (1 - 0.8 * s * draw.held(_half_plane, o.shape[-2:], 2 * (scale or 1)))


def shot_noise(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Poisson(n·o/255)·255/n, where n = 15/s² photons make white."""
    photons_per_level = 15 / s.clamp(min=1e-3) ** 2 / 255
    return draw.poisson(o * photons_per_level) / photons_per_level


def crystals(draw: Draws, canvas: Size, size: Size) -> Tensor:
    """Returns (B, 3, H, W) pale blue-white frost, 0 to 255: six-armed ferns on a patchy rime."""
    height, width = 2 * canvas[0], 2 * canvas[1]  # at twice the resolution, for thin needles
    count = math.ceil(40 * height * width / 168**2)
    y, x, phase, reach, light = draw.uniform(5, count, 1, 1, 1).unbind(1)
    t = torch.linspace(0, 1, 24, device=y.device)
    sixths = torch.arange(6, device=y.device)[:, None, None]
    arm = torch.polar(6 + 18 * reach**2, 2 * math.pi * (phase + sixths / 6))
    # An arm has three pairs of barbs at 60°, which shorten towards its tip.
    roots = t[[6, 12, 17]][:, None]
    barb = 0.5 * (1 - roots) * t[::3] * complex(0.5, 0.866)
    fern = torch.cat([t + 0j, (roots + barb).flatten(), (roots + barb.conj()).flatten()])
    points = torch.complex(x * width, y * height) + arm * fern
    pixel = points.imag.floor().long() % height * width + points.real.floor().long() % width
    needles = y.new_zeros(len(y), height * width).scatter_reduce_(
        1, pixel.flatten(1), (0.5 + 0.5 * light).expand(pixel.shape).flatten(1), "amax"
    )
    rime = (0.5 + 0.16 * fractal_noise(draw, 1, (height, width))).clamp(0, 1)
    ice = resize(rime + (1 - rime) * needles.view_as(rime), size)
    return ice * torch.lerp(colour(y, 170, 210, 255), y.new_full((), 255), ice)


def _half_plane(draw: Draws, size: Size, blur: float) -> Tensor:
    """Returns (B, 1, H, W), 1 in the shade. Its edge is blurred by a Gaussian of `blur` px."""
    down, across, phase = uniform(draw, 3)
    y, x = pixel_centres(size, phase.device)
    y, x = y - size[0] * (0.25 + down / 2), x - size[1] * (0.25 + across / 2)
    angle = 2 * math.pi * phase
    return torch.special.ndtr((x * angle.cos() + y * angle.sin()) / blur)
