"""Quicker ways to the frames of VDCS on a CPU, from uint8 to uint8.

Each gives what its formula in `vdcs` does, up to the rounding of floats: under 1% of the values
differ, by one grey level. Frames are (B, H, W, 3), and the other arguments are the formula's.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions import vdcs
from allweather.corruptions.imaging import Draws, convolve
from allweather.media.frames import resize, to_frames, to_tensor

Quick = Callable[[np.ndarray, Tensor, Draws, float | None], np.ndarray]

_LONG_LINE = 36  # px, beyond which an FFT is quicker
_RUN = 10_000  # values; for more, OpenBLAS would start threads


def plainly(
    formula: Callable[..., Tensor], frames: np.ndarray, s: Tensor, draw: Draws, scale: float | None
) -> np.ndarray:
    """Applies any formula."""
    return to_frames(formula(to_tensor(frames), s, draw, scale), reuse=True)


def _whitened(
    shapes: Callable[..., Tensor],
    opacity: float,
    frames: np.ndarray,
    s: Tensor,
    draw: Draws,
    scale: float | None,
) -> np.ndarray:
    """Stretches the opacity to the frames' own layout, so that they need not be transposed."""
    height, width = frames.shape[1:3]
    like = s.expand(-1, 3, height, width)  # only its size is read
    canvases = opacity * shapes(like, s, draw, scale)
    result = torch.from_numpy(frames.astype(np.float32, order="C"))
    white = result.new_full((), 255)
    if scale and scale > 1:
        for o, (a,) in zip(result, canvases, strict=True):
            a = _stretch(_stretch(a.T.contiguous(), width, repeat=3).T.contiguous(), height)
            o.view(height, -1).lerp_(white, a)
    else:
        planes = [resize(canvases, (height, width))[:, 0].numpy()] * 3
        result.lerp_(white, torch.from_numpy(np.stack(planes, axis=-1)))
    return result.round_().numpy().astype(np.uint8)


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
    radius = int(length / 2 + 1)
    kernels = vdcs.motion_kernel(s, draw, scale, radius)
    if length > _LONG_LINE or radius >= min(frames.shape[1:3]):  # it is then reflected twice
        return to_frames(convolve(to_tensor(frames), kernels), reuse=True)
    return _sum_of_shifts(frames, kernels[:, 0].numpy())


def _sum_of_shifts(frames: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    """`convolve` for symmetric kernels. With a frame's rows end to end, a shift is an offset."""
    from scipy.linalg.blas import saxpy

    height, width = frames.shape[1:3]
    border = [kernels.shape[-1] // 2] * 2
    padded = np.pad(frames, [[0, 0], border, border, [0, 0]], mode="reflect")
    stride = 3 * padded.shape[2]
    length = (height - 1) * stride + 3 * width
    runs = [(start, min(_RUN, length - start)) for start in range(0, length, _RUN)]
    result = np.empty(frames.shape, np.uint8)
    for frame, kernel, out in zip(padded, kernels, result, strict=True):
        values, total = frame.ravel().astype(np.float32), np.zeros(height * stride, np.float32)
        y, x = kernel.nonzero()
        taps = list(zip((y * stride + 3 * x).tolist(), kernel[y, x].tolist(), strict=True))
        for (start, count), (offset, weight) in itertools.product(runs, taps):
            saxpy(values, total, count, weight, start + offset, 1, start)
        out[:] = total.round(out=total).reshape(height, -1, 3)[:, :width]
    return result


def _jpeg(frames: np.ndarray, s: Tensor, draw: Draws, scale: float | None) -> np.ndarray:
    return vdcs.libjpeg(frames, vdcs.jpeg_quality(s))


QUICK: dict[Callable[..., Tensor], Quick] = {
    vdcs.rain: functools.partial(_whitened, vdcs.streaks, vdcs.RAIN_OPACITY),
    vdcs.snow: functools.partial(_whitened, vdcs.flakes, vdcs.SNOW_OPACITY),
    vdcs.motion_blur: _motion_blur,
    vdcs.jpeg: _jpeg,
}
