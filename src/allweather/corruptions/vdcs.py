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

RAIN_OPACITY, SNOW_OPACITY = 0.3, 0.5


def rain(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """White streaks."""
    m = streaks(o, s, draw, scale)
    return _blend(o, 255, RAIN_OPACITY * resize(m, (o.shape[-2], o.shape[-1])))


def streaks(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """⌊500s⌋ streaks, 3 to 10 px long, at 70° to 90° from the horizontal, on the canvas."""
    numbers, y, x, length, angle = _shapes(o, s, draw, scale, count=500)
    angle = torch.deg2rad(70 + 20 * angle)
    along = torch.arange(10.0, device=o.device)[:, None]
    y, x = y + along * angle.sin(), x + along * angle.cos()
    covered = ((8 * length).floor() + 3 - along).clamp_(0, 1).mul_(numbers > 0)
    return _soften(_topmost(canvas_size(o, scale), y, x, covered))


def snow(o: Tensor, s: Tensor, draw: Draws, scale: float | None, largest: int = 2) -> Tensor:
    """White flakes."""
    m = flakes(o, s, draw, scale, largest)
    return _blend(o, 255, SNOW_OPACITY * resize(m, (o.shape[-2], o.shape[-1])))


def flakes(o: Tensor, s: Tensor, draw: Draws, scale: float | None, largest: int = 2) -> Tensor:
    """⌊1000s⌋ discs of radius 1 to `largest` px, later over earlier, on the canvas.

    A disc of radius 1 is its centre grown once, and one of radius 2 is that grown again.
    """
    numbers, y, x, radius, value = _shapes(o, s, draw, scale, count=1000)
    size = canvas_size(o, scale)
    numbers = numbers.to(torch.int16 if numbers.shape[-1] < 2**15 else torch.int32)
    large = _topmost(size, y, x, numbers * (largest * radius >= 1))
    topmost = _grow(torch.maximum(_topmost(size, y, x, numbers), _grow(large)))
    values = F.pad((200 + 55 * value[:, 0]) / 255, (1, 0))
    return _soften(values.gather(1, topmost.flatten(1).long()).view_as(topmost))


def fine_snow(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Snow as in the authors' release, whose flakes all have a radius of 1 px."""
    return snow(o, s, draw, scale, largest=1)


def haze(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """A grey veil that thickens down the frame."""
    height = o.shape[-2]
    a = 0.7 * s * (torch.arange(height, device=o.device)[:, None] / height).sqrt()
    return _blend(o, 200, a)


def motion_blur(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Smeared along a line, with a reflected border."""
    return convolve(o, motion_kernel(s, draw, scale, math.ceil(12.5 * (scale or 1) + 0.5)))


def motion_length(s: Tensor, scale: float | None) -> Tensor:
    return (5 + 20 * s) * (scale or 1.0)


def motion_kernel(s: Tensor, draw: Draws, scale: float | None, radius: int) -> Tensor:
    """An anti-aliased line of that length at a random angle, (B, 1, K, K)."""
    length = motion_length(s, scale)
    angle = 2 * math.pi * draw.uniform(1, 1, 1)
    x = torch.arange(-radius, radius + 1, device=s.device)
    y = x[:, None]
    cos, sin = angle.cos(), angle.sin()
    along, across = x * cos + y * sin, y * cos - x * sin
    line = (length / 2 + 0.5 - along.abs()).clamp(0, 1) * (1 - across.abs()).clamp(min=0)
    return line / line.sum((-2, -1), keepdim=True)


def gaussian_noise(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Noise of deviation 25s on each pixel and channel."""
    return draw.normal(*o.shape[1:]).mul_(25 * s).add_(o)


def low_light(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Dimmed by 0.8s, with noise of deviation 15s."""
    return draw.normal(*o.shape[1:]).mul_(15 * s).add_((1 - 0.8 * s) * o)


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


def _shapes(
    o: Tensor, s: Tensor, draw: Draws, scale: float | None, count: int
) -> tuple[Tensor, ...]:
    """Draws `count` shapes to 84² px: numbers, rows, columns and two U[0, 1) traits, (B, 1, N).

    The first ⌊count·s⌋ are numbered from 1. The rest are numbered 0, and are not painted.
    """
    height, width = canvas_size(o, scale)
    count = round(count * height * width / 84**2) if scale else count
    painted = count * s[:, 0] + 1e-3  # the margin keeps float32 from turning 500 × 0.7 into 349
    kept = min(int(painted.max()) + 1, count) if s.is_cpu else count  # a GPU would have to wait
    y, x, *traits = draw.uniform(4, 1, count)[..., :kept].unbind(1)
    number = torch.arange(1, kept + 1, device=s.device, dtype=torch.float32)
    return number * (number <= painted), y * height, x * width, *traits


def _topmost(size: Size, y: Tensor, x: Tensor, values: Tensor) -> Tensor:
    """Returns (B, 1, H, W): the largest of the (B, P, N) values whose points lie in each pixel.

    Points wrap around the edges, so that every pixel is as likely to be covered.
    """
    height, width = size
    y, x = y.floor(), x.floor()
    y.sub_((y / height).floor_(), alpha=height)
    pixel = x.sub_((x / width).floor_(), alpha=width).add_(y, alpha=width)
    topmost = values.new_zeros(len(values), height * width)
    topmost.scatter_reduce_(1, pixel.int().long().flatten(1), values.flatten(1), "amax")
    return topmost.view(-1, 1, height, width)


def _grow(m: Tensor) -> Tensor:
    """Gives each pixel the largest value of it and its four neighbours, around the edges too."""
    grown = m.roll(1, 2)
    for shifted in (m, m.roll(-1, 2), m.roll(1, 3), m.roll(-1, 3)):
        torch.maximum(grown, shifted, out=grown)
    return grown


def _soften(m: Tensor) -> Tensor:
    """The 3×3 Gaussian, which is [1, 2, 1] / 4 along each axis."""
    m = reflect(m, 1)
    m = m[..., :-2, :].add(m[..., 1:-1, :], alpha=2).add_(m[..., 2:, :])
    return m[..., :-2].add(m[..., 1:-1], alpha=2).add_(m[..., 2:]).div_(16)


def jpeg_quality(s: Tensor) -> Tensor:
    """Returns libjpeg's quality for each severity."""
    return (90 - 80 * s).round()


def libjpeg(frames: np.ndarray, quality: Tensor) -> np.ndarray:
    """Encodes and decodes each of (B, H, W, 3) uint8 frames at its quality."""
    result, size = np.empty(frames.shape, np.uint8), frames.shape[2:0:-1]
    image = Image.new("RGB", size, None)
    levels = quality.flatten().tolist()
    for frame, out, level in zip(np.ascontiguousarray(frames), result, levels, strict=True):
        image.frombytes(frame.data)
        # Going straight to the codec saves handling the options and the header in Python.
        image.frombytes(image.tobytes("jpeg", "RGB", int(level)), "jpeg", "RGB", "")
        out[:] = np.frombuffer(image.tobytes(), np.uint8).reshape(out.shape)
    return result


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


@functools.cache
def _jpeg_constants(device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The colour transform and its inverse, the DCT, and the (1, 2, 8, 8) standard tables."""
    jfif = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
    to_ycbcr = torch.tensor(jfif)
    k = torch.arange(8.0)
    dct = torch.cos(math.pi * k[:, None] * (k + 0.5) / 8) / 2
    dct[0] /= math.sqrt(2)
    # At quality 50 libjpeg writes the standard tables unscaled.
    file = io.BytesIO(Image.new("RGB", (8, 8)).tobytes("jpeg", "RGB", 50))
    written = Image.open(file).quantization  # type: ignore[attr-defined]
    tables = torch.tensor([written[0], written[1]], dtype=torch.float32).view(1, 2, 8, 8)
    return to_ycbcr.to(device), to_ycbcr.inverse().to(device), dct.to(device), tables.to(device)
