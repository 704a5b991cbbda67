"""Quicker ways to the frames of VDCS on a CPU, from uint8 to uint8.

Each gives what its formula in `vdcs` does, up to the rounding of floats: about one value in 30,000
differs, by one grey level. Frames are (B, H, W, 3), and the other arguments are the formula's.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions import vdcs
from allweather.corruptions.imaging import Draws, convolve, reflect
from allweather.media.frames import to_frames, to_tensor

Quick = Callable[[np.ndarray, Tensor, Draws, float | None], np.ndarray]

_LONG_LINE = 36  # px, beyond which an FFT is quicker
_RUN = 10_000  # values; for more, OpenBLAS would start threads


def plainly(
    formula: Callable[..., Tensor], frames: np.ndarray, s: Tensor, draw: Draws, scale: float | None
) -> np.ndarray:
    """Applies any formula."""
    return to_frames(formula(to_tensor(frames), s, draw, scale), reuse=True)


def _whitened(
    formula: Callable[..., Tensor],
    shapes: Callable[..., Tensor],
    opacity: float,
    frames: np.ndarray,
    s: Tensor,
    draw: Draws,
    scale: float | None,
) -> np.ndarray:
    """Stretches the opacity to the frames' own layout, so that they need not be transposed."""
    if not scale or scale <= 1:
        return plainly(formula, frames, s, draw, scale)
    height, width = frames.shape[1:3]
    like = s.expand(-1, 3, height, width)  # only its size is read
    canvases = opacity * shapes(like, s, draw, scale)
    result = frames.astype(np.float32, order="C")
    for o, (a,) in zip(torch.from_numpy(result), canvases, strict=True):
        a = _stretch(_stretch(a.T.contiguous(), width, repeat=3).T.contiguous(), height)
        o.view(height, -1).lerp_(a.new_full((), 255), a).round_()
    return result.astype(np.uint8)


def _stretch(rows: Tensor, count: int, repeat: int = 1) -> Tensor:
    """Interpolates `count` rows linearly in one pass, and gives each `repeat` times."""
    pairs, weights = _neighbours(len(rows), count, repeat)
    return F.embedding_bag(pairs, rows, mode="sum", per_sample_weights=weights)


@functools.lru_cache(16)
def _neighbours(given: int, count: int, repeat: int) -> tuple[Tensor, Tensor]:
    centres = (torch.arange(count).repeat_interleave(repeat) + 0.5) * (given / count) - 0.5
    above = centres.clamp_(0, given - 1).long()
    pairs = torch.stack([above, (above + 1).clamp_(max=given - 1)], 1)
    return pairs, torch.stack([above + 1 - centres, centres - above], 1)


def _motion_blur(frames: np.ndarray, s: Tensor, draw: Draws, scale: float | None) -> np.ndarray:
    """The kernel has room for the longest line, and a line fills little of it."""
    length = float(vdcs.motion_length(s[0], scale))
    kernels = vdcs.motion_kernel(s, draw, scale, radius=int(length / 2 + 1))
    blur = convolve if length > _LONG_LINE else _sum_of_shifts
    return to_frames(blur(to_tensor(frames), kernels), reuse=True)


def _sum_of_shifts(o: Tensor, kernels: Tensor) -> Tensor:
    """`convolve` for symmetric kernels. With a plane's rows end to end, a shift is an offset."""
    from scipy.linalg.blas import saxpy

    height, width = o.shape[2:]
    padded = reflect(o, kernels.shape[-1] // 2)
    stride = padded.shape[-1]
    sums = o.new_zeros(len(o), 3, height * stride)
    length = (height - 1) * stride + width
    runs = [(start, min(_RUN, length - start)) for start in range(0, length, _RUN)]
    each = padded.flatten(2).numpy(), sums.numpy(), kernels[:, 0].numpy()
    for planes, totals, kernel in zip(*each, strict=True):
        y, x = kernel.nonzero()
        taps = list(zip((y * stride + x).tolist(), kernel[y, x].tolist(), strict=True))
        for plane, total in zip(planes, totals, strict=True):
            for (start, count), (offset, weight) in itertools.product(runs, taps):
                saxpy(plane, total, count, weight, start + offset, 1, start)
    return sums.unflatten(2, (height, stride))[..., :width]


def _jpeg(frames: np.ndarray, s: Tensor, draw: Draws, scale: float | None) -> np.ndarray:
    return vdcs.libjpeg(frames, vdcs.jpeg_quality(s))


QUICK: dict[Callable[..., Tensor], Quick] = {
    vdcs.rain: functools.partial(_whitened, vdcs.rain, vdcs.streaks, vdcs.RAIN_OPACITY),
    vdcs.snow: functools.partial(_whitened, vdcs.snow, vdcs.flakes, vdcs.SNOW_OPACITY),
    vdcs.motion_blur: _motion_blur,
    vdcs.jpeg: _jpeg,
}
