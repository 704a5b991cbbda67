"""PSNR, SSIM and flicker against clean frames, over all pixels and over a mask."""

import math

import numpy as np
from scipy import ndimage

MAX_PSNR = 60.0
_SIGMA, _RADIUS = 1.5, 5
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_SCORES = ("psnr", "ssim", "moving_psnr", "moving_ssim", "flicker")
_LUMA = np.array([0.299, 0.587, 0.114])


def ssim_map(frame: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Returns the (H, W) SSIM of the luma of two (H, W, 3) uint8 frames (Wang et al. 2004).

    The window is the paper's 11 × 11 Gaussian. The border is reflected, where the paper drops it.
    """
    x, y = frame @ _LUMA, clean @ _LUMA
    mx, my, squares, product = (
        ndimage.gaussian_filter(image, _SIGMA, radius=_RADIUS)
        for image in (x, y, x * x + y * y, x * y)
    )
    cross, power = mx * my, mx**2 + my**2
    return (
        (2 * cross + _C1)
        * (2 * (product - cross) + _C2)
        / ((power + _C1) * (squares - power + _C2))
    )


class Tally:
    """Pools the errors of frames, so that each pixel counts the same.

    Flicker is the mean absolute change of a pixel's error from one frame to the next, in grey
    levels. True motion and a steady error both give 0.

    >>> tally, clean = Tally(), np.zeros((8, 8, 3), np.uint8)
    >>> for level in (10, 14):
    ...     tally.add(clean + level, clean, np.ones((8, 8), bool), follows=level == 14)
    >>> tally.scores()["flicker"]
    4.0
    """

    def __init__(self) -> None:
        self._totals = dict.fromkeys(_SCORES, 0.0)
        self._counts = dict.fromkeys(_SCORES, 0)
        self._last: np.ndarray | None = None

    def add(self, frame: np.ndarray, clean: np.ndarray, moving: np.ndarray, follows: bool) -> None:
        """Adds an (H, W, 3) uint8 frame. `follows` says that it comes right after the last one."""
        error = frame.astype(np.int16) - clean
        squared, ssim = np.square(error, dtype=np.int32), ssim_map(frame, clean)
        found = {"psnr": squared, "ssim": ssim}
        found |= {f"moving_{name}": values[moving] for name, values in found.items()}
        if follows and self._last is not None:
            found["flicker"] = np.abs(error - self._last)
        for name, values in found.items():
            self._totals[name] += float(values.sum(dtype=np.float64))
            self._counts[name] += values.size
        self._last = error

    def scores(self) -> dict[str, float | None]:
        """Returns each score, or None where no pixel counted. PSNR is capped at `MAX_PSNR`."""
        scores = {name: self._totals[name] / n if n else None for name, n in self._counts.items()}
        for name in ("psnr", "moving_psnr"):
            if (mse := scores[name]) is not None:
                scores[name] = min(10 * math.log10(255**2 / mse), MAX_PSNR) if mse else MAX_PSNR
        return scores
