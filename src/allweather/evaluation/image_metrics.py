"""PSNR, SSIM and flicker against clean frames, over all pixels and over a mask."""

import dataclasses
import math

import numpy as np
from scipy import ndimage

MAX_PSNR = 60.0
_SIGMA, _RADIUS = 1.5, 5
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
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


@dataclasses.dataclass
class _Mean:
    total: float = 0.0
    count: int = 0

    def add(self, values: np.ndarray) -> None:
        self.total += float(values.sum(dtype=np.float64))
        self.count += values.size

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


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
        names = ("psnr", "ssim", "moving_psnr", "moving_ssim", "flicker")
        self._means = {name: _Mean() for name in names}
        self._last: np.ndarray | None = None

    def add(self, frame: np.ndarray, clean: np.ndarray, moving: np.ndarray, follows: bool) -> None:
        """Adds an (H, W, 3) uint8 frame. `follows` says that it comes right after the last one."""
        error = frame.astype(np.int16) - clean
        squared, ssim = np.square(error, dtype=np.int32), ssim_map(frame, clean)
        for name, values in (("psnr", squared), ("ssim", ssim)):
            self._means[name].add(values)
            self._means[f"moving_{name}"].add(values[moving])
        if follows and self._last is not None:
            self._means["flicker"].add(np.abs(error - self._last))
        self._last = error

    def scores(self) -> dict[str, float | None]:
        """Returns each score, or None where no pixel counted. PSNR is capped at `MAX_PSNR`."""
        scores = {name: mean.value for name, mean in self._means.items()}
        for name in ("psnr", "moving_psnr"):
            if (mse := scores[name]) is not None:
                scores[name] = min(10 * math.log10(255**2 / mse), MAX_PSNR) if mse else MAX_PSNR
        return scores
