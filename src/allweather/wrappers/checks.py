"""Holding an environment's frames against what its observation space says of them."""

from collections.abc import Mapping, Sequence

import numpy as np

from allweather.core.errors import InputError
from allweather.wrappers.cameras import Camera, Ranges
from allweather.wrappers.transform import Sample

# So many steps of nothing but 0 and 1 are a picture in [0, 1], and no longer a dark start.
DARK_STEPS = 5


class FrameCheck:
    """A `Transform` that changes nothing, and refuses frames that would be misread.

    `Layout` refuses a wrong shape, NaN and values out of range in any frame. This watches the
    first frames for what only they can show: a picture in [0, 1] whose space says [0, 255].

    Args:
        cameras: From `find_cameras`.
        value_range: What that was given. A range that the user has stated is not doubted.
    """

    def __init__(self, cameras: Sequence[Camera], value_range: Ranges = None) -> None:
        stated = value_range if isinstance(value_range, Mapping) else {}
        is_stated = value_range is not None and not stated
        # The cameras that have yet to show a bright pixel, with their steps of 0 and 1 so far.
        self._dark_steps = {
            camera: 0
            for camera in cameras
            if camera.layout.value_range == (0, 255) and not (is_stated or camera.name in stated)
        }

    def __call__(self, samples: Sequence[Sample]) -> None:
        for camera in list(self._dark_steps):
            self._check_range(camera, samples)

    def _check_range(self, camera: Camera, samples: Sequence[Sample]) -> None:
        # An inner `Corrupt` has checked its input, and may have darkened it.
        samples = [sample for sample in samples if "corruption" not in sample.info]
        if not samples:
            return
        values = np.stack([camera.split(sample.obs) for sample in samples])
        low, high = float(values.min()), float(values.max())
        # Resizing overshoots 1 a little, and standardised frames reach about 3.
        if high > (4 if low < 0 else 1.5):
            del self._dark_steps[camera]
            return
        if low < high and not all(sample.is_first for sample in samples):
            self._dark_steps[camera] += 1
        has_fractions = values.dtype.kind == "f" and (values % 1 > 0).any()
        if low < 0 or has_fractions or self._dark_steps[camera] >= DARK_STEPS:
            raise InputError(
                f"{camera.title} has values from {low:g} to {high:g}, though its space gives the "
                "range [0, 255]. Correct the space, or pass value_range=(black, white): "
                f"({-1 if low < 0 else 0}, 1) if it was scaled so, or (0, 255) if it is that dark."
            )
