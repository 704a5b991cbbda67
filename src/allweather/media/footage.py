"""What the readers of video and images give, and what the video writer takes."""

import dataclasses
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from allweather.core.errors import InputError
from allweather.media.frames import MAX_SIDE, MIN_SIDE


class Frame(NamedTuple):
    """An upright (H, W, 3) uint8 RGB picture, shown at `time` for `duration`, in seconds."""

    pixels: np.ndarray
    time: Fraction
    duration: Fraction


class Colors(NamedTuple):
    """Colour tags by FFmpeg's names and numbers. The default is BT.601 in limited range."""

    colorspace: int = 6
    color_range: int = 1
    color_primaries: int = 2
    color_trc: int = 2


@dataclasses.dataclass
class Footage:
    """Frames that can be read once, with what a faithful copy of them needs.

    Attributes:
        frames: All of one size, at rising times.
        fps: The usual number of frames a second.
        tick: The seconds of which every time is a multiple.
        aspect: A pixel's width over its height, if known.
        colors: How the frames were stored as YUV.
        original: The video file that they come from, which may hold audio.
        progress: The share read so far, 0 to 1.
        warnings: What reading or writing dropped or changed. It grows as frames are read.
    """

    frames: Iterator[Frame]
    fps: Fraction
    tick: Fraction
    aspect: Fraction | None = None
    colors: Colors = dataclasses.field(default_factory=Colors)
    original: Path | None = None
    progress: float = 0.0
    warnings: list[str] = dataclasses.field(default_factory=list)

    def warn(self, text: str) -> None:
        """Adds to `warnings`, once."""
        if text not in self.warnings:
            self.warnings.append(text)


def at_rate(pictures: Iterable[np.ndarray], fps: float) -> Footage:
    """Returns pictures as footage that starts at zero and has a constant frame rate."""
    tick = 1 / Fraction(fps).limit_denominator(1001)
    frames = (Frame(pixels, index * tick, tick) for index, pixels in enumerate(pictures))
    return Footage(frames, 1 / tick, tick)


def too_large(path: Path, size: str = "a frame") -> InputError:
    """Builds the error for a frame with a side over `MAX_SIDE`."""
    return InputError(f"{path} holds {size}, over the limit of {MAX_SIDE} a side. Scale it down.")


def check_sides(path: Path, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise too_large(path, f"a frame of {width} × {height} pixels")


def check_min_side(path: Path, width: int, height: int) -> None:
    if min(width, height) < MIN_SIDE:
        raise InputError(
            f"{path} is {width} × {height} pixels, under the least of {MIN_SIDE} a side. "
            "Scale it up."
        )


class Clock:
    """Mends the timestamps of one stream so that they rise. Valid ones pass unchanged.

    >>> clock = Clock(tick=Fraction(1))
    >>> [int(clock(time, step=Fraction(10))) for time in (50, None, 60, 70, 0, 10)]
    [50, 60, 61, 70, 80, 90]
    """

    def __init__(self, tick: Fraction) -> None:
        self._tick = tick
        self._shift = Fraction(0)
        self._next = Fraction(0)
        self._last: Fraction | None = None
        self.moved = False

    def __call__(self, stamp: int | None, step: Fraction) -> Fraction:
        """Returns the seconds of a stamp, in ticks, on something that lasts about `step`."""
        time = self._next if stamp is None else stamp * self._tick + self._shift
        if self._last is not None and time <= self._last:
            self.moved = True
            if self._last - time > 2 * step:  # joined recordings: the count starts again
                self._shift += self._next - time
                time = self._next
            time = max(time, self._last + self._tick)
        self._last = time
        self._next = time + max(step, self._tick)
        return time
