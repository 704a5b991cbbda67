"""How an image observation holds its frames, and the way to RGB frames and back."""

import functools
import math
import re
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from allweather.core.errors import InputError
from allweather.media.frames import MIN_SIDE, Size, check_size, to_grey

Range = tuple[float, float]

RANGES = ((0, 255), (0, 1), (-1, 1))
# Resizing leaves a few values out of range: on average, by less than this share of it.
_OVERSHOOT = 0.01
# What is inferred. `layout=` takes any order of the axes.
_USUAL = ("HW", "HWC", "CHW", "THWC", "TCHW", "HWCT", "THW", "HWT", "(TC)HW", "HW(TC)")


@dataclass(frozen=True)
class Layout:
    """The axes and the values of one camera's array.

    Attributes:
        axes: Such as "HWC", "THW" or "(TC)HW", where "(TC)" is one axis of RGB frames end to end.
        lengths: (T, H, W, C). T is 1 where nothing is stacked, and C is 1 for grey.
        value_range: The values of black and of white.
        bounds: The lowest and the highest value of the space.

    >>> layout = Layout.of(Box(0, 1, (9, 48, 64)), "(TC)HW")
    >>> frames = layout.to_rgb(layout.split(np.ones((9, 48, 64), np.float32)))
    >>> frames.shape, int(frames.max())
    ((3, 48, 64, 3), 255)
    """

    axes: str
    shape: tuple[int, ...]
    lengths: tuple[int, ...]
    value_range: Range
    bounds: Range

    @classmethod
    def of(
        cls, space: Box, axes: str | None = None, value_range: Range | None = None, stack: int = 1
    ) -> "Layout":
        """Infers what `find_cameras` was not given, or refuses a space that is ambiguous."""
        axes = _infer_axes(space.shape, stack) if axes is None else axes
        lengths = _lengths(axes, space.shape)
        if lengths is None:
            raise InputError(
                f"layout={axes!r} does not describe the shape {space.shape}. Give one letter for "
                "each axis: H, W, C (1, 3 or 4 channels), T (stacked frames), V (views or worlds), "
                "or (TC) or (VC) for RGB frames joined on one axis."
            )
        check_size(lengths[1:3])
        bounds = float(space.low.min()), float(space.high.max())
        black, white = _check_range(value_range, bounds)
        if bounds in RANGES:  # the user may have corrected them
            bounds = min(bounds[0], black), max(bounds[1], white)
        return cls(axes, space.shape, lengths, (black, white), bounds)

    @property
    def size(self) -> Size:
        """(H, W) of a frame."""
        return self.lengths[1], self.lengths[2]

    def check(self, array: object, what: str) -> None:
        """Refuses an array of another shape, with NaN, or out of range by more than overshoot."""
        if not isinstance(array, np.ndarray) or array.shape != self.shape:
            raise InputError(
                f"{what} breaks its space, which promises a NumPy array of shape {self.shape}; got "
                f"{type(array).__name__} of shape {tuple(getattr(array, 'shape', ()))}. Correct "
                "the space, or apply this wrapper before the one that converts the observation."
            )
        if self._is_levels(array):
            return
        black, white = self.value_range
        low, high = float(array.min()), float(array.max())
        if not math.isfinite(high - low):
            raise InputError(
                f"{what} holds NaN or infinity, which is no picture. Mend the environment, or "
                "replace those values in a wrapper, as with np.nan_to_num."
            )
        if black <= low and high <= white:
            return
        values = array.astype(np.float64)
        excess = np.abs(values - values.clip(black, white)) / (white - black)
        if excess.max() >= 1 or excess.mean() > _OVERSHOOT:
            raise InputError(
                f"{what} has values from {low:g} to {high:g}, outside the range [{black:g}, "
                f"{white:g}]. Correct the space, or pass the true value_range=(black, white)."
            )

    def split(self, array: np.ndarray) -> np.ndarray:
        """Rearranges an array into (T, H, W, C), keeping its dtype and values."""
        order = self._order
        return array.reshape([self.lengths[i] for i in order]).transpose(
            [order.index(i) for i in range(4)]
        )

    def join(self, parts: np.ndarray) -> np.ndarray:
        """Undoes `split`."""
        return np.ascontiguousarray(parts.transpose(self._order)).reshape(self.shape)

    def to_rgb(self, parts: np.ndarray) -> np.ndarray:
        """Turns (T, H, W, C) from `split` into (T, H, W, 3) uint8."""
        levels = self._levels(parts)
        return levels if self.lengths[3] == 3 else levels.repeat(3, axis=-1)

    def from_rgb(self, frames: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """Undoes `to_rgb(parts)`. A value whose level has not changed comes back bit for bit."""
        if self.lengths[3] == 1:
            frames = to_grey(frames)
        if self._is_levels(parts):
            return frames
        black, white = self.value_range
        values = np.linspace(black, white, 256).clip(*self.bounds)
        values = values if parts.dtype.kind == "f" else np.rint(values)
        return np.where(frames == self._levels(parts), parts, values.astype(parts.dtype)[frames])

    @functools.cached_property
    def _order(self) -> list[int]:
        """Where each of the array's axes, followed by the absent ones, lies in THWC."""
        letters = dict.fromkeys(re.sub(r"[()]", "", self.axes) + "TC")
        return ["THWC".index(letter) for letter in letters]

    def _is_levels(self, parts: np.ndarray) -> bool:
        return parts.dtype == np.uint8 and self.value_range == self.bounds == (0, 255)

    def _levels(self, parts: np.ndarray) -> np.ndarray:
        if self._is_levels(parts):
            return parts
        black, white = self.value_range
        levels = np.rint((parts.astype(np.float32) - black) * (255 / (white - black)))
        return levels.clip(0, 255).astype(np.uint8)


def readings(shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Returns each usual layout that a shape could have, with its (T, H, W, C).

    >>> readings((9, 84, 84))
    {'THW': (9, 84, 84, 1), '(TC)HW': (3, 84, 84, 3)}
    """
    found = {}
    for axes in _USUAL:
        lengths = _lengths(axes, shape)
        if lengths is None or min(lengths[1:3]) < MIN_SIDE:
            continue
        stack, height, width, channels = lengths
        # Of three axes, the two longest are the sides.
        if len(shape) != 3 or stack * channels < min(height, width):
            found[axes] = lengths
    return found


def _lengths(axes: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns (T, H, W, C), or None if `axes` cannot describe the shape."""
    names = re.findall(r"\(TC\)|.", axes) if isinstance(axes, str) else []
    letters = "".join(sorted("".join(names).replace("(TC)", "TC")))
    if len(names) != len(shape) or letters not in ("HW", "CHW", "HTW", "CHTW"):
        return None
    length = {"T": 1, "C": 1} | dict(zip(names, shape, strict=True))
    if "(TC)" in length:
        length |= {"T": length["(TC)"] // 3, "C": 3}
    lengths = tuple(length[letter] for letter in "THWC")
    return lengths if length["C"] in (1, 3) and math.prod(lengths) == math.prod(shape) else None


def _infer_axes(shape: tuple[int, ...], stack: int) -> str:
    found = readings(shape)
    for count in (stack, 1):
        if matching := [axes for axes, lengths in found.items() if lengths[0] == count]:
            return matching[0]
    if not found:
        raise InputError(
            f"The shape {shape} is not that of a usual image with sides of at least {MIN_SIDE}. "
            'Name its axes with `layout=`, such as "CHW", "THWC" or, with V for views, "TVHWC".'
        )
    # (4, H, W) is Atari's usual stack. The wrappers check that its frames slide.
    if len(found) == 1 and not (len(shape) == 3 and shape[-1] == 4):
        return next(iter(found))
    raise InputError(f"The shape {shape} is ambiguous. Pass {layout_choices(shape)}.")


def layout_choices(shape: tuple[int, ...]) -> str:
    """Words the layouts that a shape with several frames could have.

    >>> layout_choices((2, 48, 64, 3))
    'layout="THWC" for 2 RGB frames, or layout="VHWC" if those are views or worlds'
    """
    found = readings(shape)
    options = [
        f'layout="{axes}" for {lengths[0]} {"RGB" if lengths[3] == 3 else "grey"} frames'
        for axes, lengths in found.items()
    ]
    last = list(found)[-1]
    options.append(f'layout="{last.replace("T", "V")}" if those are views or worlds')
    if found[last][0] == 4 and "C" not in last:
        options.append(f'layout="{last.replace("T", "C")}" for RGB with alpha or depth')
    return ", or ".join(options)


def _check_range(value_range: Range | None, bounds: Range) -> Range:
    if value_range is None:
        if bounds in RANGES:
            return bounds
        raise InputError(
            f"The bounds [{bounds[0]:g}, {bounds[1]:g}] do not say which values are black and "
            "white. Pass value_range=(black, white), such as (0, 1), or apply this wrapper "
            "before the frames are normalised."
        )
    try:
        black, white = map(float, value_range)
    except (TypeError, ValueError):
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise InputError(f"value_range must be (black, white), low to high; got {value_range!r}.")
    return black, white
