"""Holding an environment's frames against what its observation space says of them."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from allweather.core.errors import InputError
from allweather.wrappers.cameras import Camera, Ranges, for_camera
from allweather.wrappers.layout import layout_choices
from allweather.wrappers.transform import Sample

# After so many steps with nothing brighter than a few levels, it is no longer a dark start.
DARK_STEPS = 5
# A grid of codes, such as MiniGrid's, has sides under 32 and no code over 15.
_GRID_SIDE, _MAX_CODE = 32, 15
# An axis is watched for so many steps, and is not time after three against.
_WATCHED_STEPS, _STEPS_AGAINST = 64, 3


class FrameCheck:
    """A `Transform` that changes nothing, and refuses frames that would be misread.

    `Layout.check` refuses what is wrong with any one frame. This watches the first frames for
    what only they can show: a picture in [0, 1] whose space gives a wider range, a grid of codes,
    and views that were taken for a stack.

    Args:
        cameras: From `find_cameras`.
        value_range: What that was given. A range that the user has stated is not doubted.
        unproven: The cameras whose stack is inferred from their shape alone.
    """

    def __init__(
        self, cameras: Sequence[Camera], value_range: Ranges = None, unproven: Sequence[Camera] = ()
    ) -> None:
        inferred = [camera for camera in cameras if for_camera(value_range, camera.entry) is None]
        self._watches: list[_Watch] = [
            *(_LevelsWatch(camera) for camera in inferred if camera.layout.value_range == (0, 255)),
            *(_SignWatch(camera) for camera in inferred if camera.layout.value_range == (-1, 1)),
            *(_StackWatch(camera) for camera in unproven),
        ]

    def __call__(self, samples: Sequence[Sample]) -> None:
        if samples:
            self._watches = [watch for watch in self._watches if not watch.settles(samples)]


class _Watch(Protocol):
    def settles(self, samples: Sequence[Sample]) -> bool:
        """Takes one step's samples, and returns whether its doubt is over, or raises."""


class _LevelsWatch:
    """Waits for a camera to show that it uses the range [0, 255]."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._dark_steps = 0
        self._highest = 0.0

    def settles(self, samples: Sequence[Sample]) -> bool:
        if _is_corrupted(samples):
            return True
        camera = self._camera
        values = np.stack([camera.split(sample.obs) for sample in samples])
        low, high = float(values.min()), float(values.max())
        self._highest = max(self._highest, high)
        has_fractions = values.dtype.kind == "f" and (values % 1 > 0).any()
        # Resizing overshoots 1 a little, and standardised frames reach about 3.
        may_be_scaled = self._highest <= (4 if low < 0 else 1.5)
        may_be_codes = high <= _MAX_CODE and max(camera.layout.size) < _GRID_SIDE
        if not may_be_scaled and (has_fractions or not may_be_codes):
            return True
        if low < high and not all(sample.is_first for sample in samples):
            self._dark_steps += 1
        found = (
            f"{camera.title} has values from {low:g} to {high:g}, though its space gives the range "
            "[0, 255]."
        )
        if may_be_scaled and (low < 0 or has_fractions or self._dark_steps >= DARK_STEPS):
            raise InputError(
                f"{found} Correct the space, or pass value_range=(black, white): "
                f"({-1 if low < 0 else 0}, 1) if it was scaled so, or (0, 255) if it is that dark."
            )
        if self._dark_steps >= DARK_STEPS:
            raise InputError(
                f"{found} It looks like a grid of codes, which no camera sees. Observe a picture, "
                "as with MiniGrid's RGBImgObsWrapper, or list the true cameras in `cameras=`. If "
                "it is a dark picture, pass value_range=(0, 255)."
            )
        return False


class _SignWatch:
    """Waits for a camera to show that it uses the lower half of [-1, 1]."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._steps = 0
        self._steps_from_zero = 0

    def settles(self, samples: Sequence[Sample]) -> bool:
        values = np.stack([self._camera.split(sample.obs) for sample in samples])
        low, high = float(values.min()), float(values.max())
        if low < 0 or _is_corrupted(samples):
            return True
        if low == high:
            return False
        self._steps += 1
        self._steps_from_zero += low < 0.05
        # Levels that were scaled to [-1, 1] are odd multiples of 1/255, and to [0, 1] any.
        levels = 255 * values.astype(np.float64)
        is_whole = np.allclose(levels, levels.round(), atol=1e-3, rtol=0)
        has_even = (levels.round()[levels > 0] % 2 == 0).any()
        if (is_whole and has_even) or self._steps_from_zero > DARK_STEPS:
            raise InputError(
                f"{self._camera.title} has values from {low:g} to {high:g}, though its space gives "
                "the range [-1, 1]. Correct the space, or pass value_range=(black, white): (0, 1) "
                "if it was scaled so, or (-1, 1) if it is that bright."
            )
        return self._steps >= _WATCHED_STEPS


class _StackWatch:
    """Looks for signs that an axis which was taken for time holds views or worlds.

    A stack slides. One that does not, because it skips frames, at least begins with padding.
    """

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._recent: dict[int, deque[np.ndarray]] = {}
        self._began_padded: dict[int, bool] = {}
        self._steps = 0
        self._steps_against = 0

    def settles(self, samples: Sequence[Sample]) -> bool:
        for sample in samples:
            frames = self._camera.read(sample.obs).astype(np.int16)
            if sample.is_first or sample.member not in self._recent:
                self._recent[sample.member] = deque(maxlen=8)
                self._began_padded[sample.member] = is_padded(self._camera, sample.obs)
            else:
                self._check_step(sample.member, frames)
            self._recent[sample.member].append(frames)
        return self._steps >= _WATCHED_STEPS * max(len(self._recent), 1)

    def _check_step(self, member: int, frames: np.ndarray) -> None:
        recent = self._recent[member]
        self._steps += 1
        began_padded = self._began_padded[member]
        if _slides(recent[-1], frames) or (began_padded and np.array_equal(recent[-1], frames)):
            return
        if _keeps_places(recent, frames):
            self._steps_against += 1
        if self._steps_against >= _STEPS_AGAINST or not began_padded:
            shape = self._camera.layout.shape
            raise InputError(
                f"{self._camera.title} has the shape {shape}, and its frames do not slide from "
                f"step to step as a stack's do. Pass {layout_choices(shape)}."
            )


def is_padded(camera: Camera, obs: object) -> bool:
    """Whether a stack is as at an episode's start: one picture, with repeats of it or blanks."""
    parts = camera.split(obs)
    black = camera.layout.value_range[0]
    return len({part.tobytes() for part in parts if part.any() and (part != black).any()}) <= 1


def _is_corrupted(samples: Sequence[Sample]) -> bool:
    """An inner `Corrupt` has checked its own input, and may have darkened or whitened it."""
    return any("corruption" in sample.info for sample in samples)


def _slides(old: np.ndarray, new: np.ndarray) -> bool:
    return any(
        np.array_equal(old[shift:], new[:-shift]) or np.array_equal(old[:-shift], new[shift:])
        for shift in range(1, len(new))
    )


def _keeps_places(recent: Sequence[np.ndarray], new: np.ndarray) -> bool:
    """Whether no frame comes from another place, and both ends are most like their own past."""
    for stack in recent:
        for i, j in itertools.permutations(range(len(new)), 2):
            if np.array_equal(new[i], stack[j]):
                return False
    old = recent[-1]
    return all(
        2 * np.abs(new[own] - old[own]).mean() < np.abs(new[own] - old[other]).mean()
        for own, other in ((0, -1), (-1, 0))
    )
