"""The `jpeg` operator: libjpeg on a CPU, and the same arithmetic in tensors on a GPU."""

import functools
import io
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions.draws import Draws
from allweather.media.frames import to_frames, to_tensor

# JFIF's transform from RGB to luma and the two colour differences.
_TO_YCBCR = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]


def jpeg(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """A round trip at quality round(90 − 80s), 4:2:0. Its blocks are 8 px at every size."""
    if o.device.type == "cpu":
        return to_tensor(libjpeg(to_frames(o), quality_at(s)))
    return tensor_jpeg(o, quality_at(s))


def quality_at(s: Tensor) -> Tensor:
    """Returns libjpeg's quality for each severity."""
    return (90 - 80 * s).round()


def libjpeg(frames: np.ndarray, quality: Tensor) -> np.ndarray:
    """Encodes and decodes each of (B, H, W, 3) uint8 frames at its quality."""
    pairs = zip(frames, quality.flatten().tolist(), strict=True)
    return np.stack([np.asarray(_encode(frame, int(q))) for frame, q in pairs])


def tensor_jpeg(o: Tensor, quality: Tensor) -> Tensor:
    """Follows `libjpeg` in floating point, without leaving the device."""
    height, width = o.shape[-2:]
    to_ycbcr, to_rgb, dct, tables = _constants(o.device)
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
def _constants(device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The colour transform and its inverse, the DCT, and the (1, 2, 8, 8) standard tables."""
    to_ycbcr = torch.tensor(_TO_YCBCR)
    k = torch.arange(8.0)
    dct = torch.cos(math.pi * k[:, None] * (k + 0.5) / 8) / 2
    dct[0] /= math.sqrt(2)
    # At quality 50 libjpeg writes the standard tables unscaled.
    written = _encode(np.zeros((8, 8, 3), np.uint8), 50).quantization  # type: ignore[attr-defined]
    tables = torch.tensor([written[0], written[1]], dtype=torch.float32).view(1, 2, 8, 8)
    return to_ycbcr.to(device), to_ycbcr.inverse().to(device), dct.to(device), tables.to(device)
