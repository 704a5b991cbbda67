"""The seven operators of VDCS (Fang et al. 2026, appendix A).

Each takes the same arguments:
    o: (B, 3, H, W) float32 frames, 0 to 255.
    s: (B, 1, 1, 1) severities in [0, 1].
    draw: The batch's random numbers. How many are drawn never depends on `s`.
    scale: min(H, W) / 84, by which lengths grow; or None to keep the lengths and counts for 84 px.
"""

import functools
import io
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions.imaging import Draws, canvas_size, convolve, reflect
from allweather.media.frames import Size, resize, to_frames, to_tensor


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


def jpeg(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """A round trip at quality round(90 − 80s), 4:2:0. Its blocks are 8 px at every size.

    On a CPU it is libjpeg's, and on a GPU the same arithmetic in tensors.
    """
    if o.device.type == "cpu":
        return to_tensor(libjpeg(to_frames(o), jpeg_quality(s)))
    return tensor_jpeg(o, jpeg_quality(s))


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


def jpeg_quality(s: Tensor) -> Tensor:
    """Returns libjpeg's quality for each severity."""
    return (90 - 80 * s).round()


def libjpeg(frames: np.ndarray, quality: Tensor) -> np.ndarray:
    """Encodes and decodes each of (B, H, W, 3) uint8 frames at its quality."""
    pairs = zip(frames, quality.flatten().tolist(), strict=True)
    return np.stack([np.asarray(_encode(frame, int(q))) for frame, q in pairs])


def tensor_jpeg(o: Tensor, quality: Tensor) -> Tensor:
    """Follows `libjpeg` in floating point, without leaving the device."""
    height, width = o.shape[-2:]
    to_ycbcr, to_rgb, dct, tables = _jpeg_constants(o.device)
    percent = torch.where(quality < 50, (5000 / quality).floor(), 200 - 2 * quality)
    steps = ((tables * percent + 50) / 100).floor().clamp(1, 255)

    o = F.pad(o, (0, -width % 16, 0, -height % 16), mode="replicate")
    ycbcr = torch.einsum("ij,bjhw->bihw", to_ycbcr, o).round()
    luma = _quantise(ycbcr[:, :1] - 128, steps[:, :1], dct) + 128
    chroma = _quantise(F.avg_pool2d(ycbcr[:, 1:], 2).round(), steps[:, 1:], dct)
    chroma = chroma[..., : -(-height // 2), : -(-width // 2)]
    chroma = F.interpolate(chroma, scale_factor=2, mode="bilinear").round()
    ycbcr = torch.cat([luma[..., :height, :width], chroma[..., :height, :width]], dim=1)
    return torch.einsum("ij,bjhw->bihw", to_rgb, ycbcr)


def _quantise(planes: Tensor, steps: Tensor, dct: Tensor) -> Tensor:
    """Rounds the DCT of each 8×8 block of (B, C, H, W) to multiples of (B, 1, 8, 8) steps."""
    blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    steps = steps[:, :, None, None]
    coefficients = dct @ blocks @ dct.T / steps
    coefficients = coefficients.sign() * (coefficients.abs() + 0.5).floor() * steps
    blocks = dct.T @ coefficients @ dct
    return blocks.transpose(3, 4).reshape(planes.shape).round().clamp(-128, 127)


def _encode(frame: np.ndarray, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=quality, subsampling="4:2:0")
    return Image.open(buffer, formats=["JPEG"])


@functools.cache
def _jpeg_constants(device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The colour transform and its inverse, the DCT, and the (1, 2, 8, 8) standard tables."""
    jfif = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
    to_ycbcr = torch.tensor(jfif)
    k = torch.arange(8.0)
    dct = torch.cos(math.pi * k[:, None] * (k + 0.5) / 8) / 2
    dct[0] /= math.sqrt(2)
    # At quality 50 libjpeg writes the standard tables unscaled.
    written = _encode(np.zeros((8, 8, 3), np.uint8), 50).quantization  # type: ignore[attr-defined]
    tables = torch.tensor([written[0], written[1]], dtype=torch.float32).view(1, 2, 8, 8)
    return to_ycbcr.to(device), to_ycbcr.inverse().to(device), dct.to(device), tables.to(device)
