"""Foreground masks for recordings: imported, or taken from motion."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from allweather.core.errors import InputError
from allweather.data.motion import Background
from allweather.media.recordings import (
    Recording,
    Span,
    clip_files,
    digest,
    named_clips,
    scale_mask,
    survey,
)
from allweather.media.video import VIDEO_SUFFIXES

MOTION = "motion"
LARGEST_MOVING_SHARE = 0.5
_LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
_LOSSY_THRESHOLD = 63  # over a codec's ringing, and under the darkest colour of DAVIS's palette

# Takes each sampled frame in order, scaled, and returns its (H, W) bool mask.
Reader = Callable[[np.ndarray], np.ndarray]


class MotionMasks:
    """The foreground is whatever differs from a fixed camera's median frame."""

    identity = MOTION

    def __init__(self, side: int) -> None:
        self._side = side

    def reader(self, span: Span, indices: Sequence[int]) -> Reader:
        from scipy import ndimage

        background = Background(span, self._side)
        return lambda frame: ndimage.median_filter(background.moving(frame), 3)  # drops specks

    def check_share(self, share: float) -> None:
        if not 0 < share <= LARGEST_MOVING_SHARE:
            raise InputError(
                "Masks from motion need a fixed camera with something moving before it, and "
                f"{share:.0%} of this footage's pixels move. Import masks, or drop --masks."
            )


class ImportedMasks:
    """A mask video or frame folder for each recording, under the same name. Black is background."""

    def __init__(self, source: Path, recordings: Sequence[Recording]) -> None:
        clips = {_key(name): clip for name, clip in named_clips(source).items()}
        if len(clips) == len(recordings) == 1:
            clips = {_key(recordings[0].name): clips.popitem()[1]}
        self._source, self._masks = source, {}
        for recording in recordings:
            if (key := _key(recording.name)) not in clips:
                raise InputError(
                    f"{source} holds no masks for {recording.name}. Add a video or a frame "
                    f"folder named {key}, or drop --masks."
                )
            if clips[key].samefile(recording.path):
                raise InputError(f"{clips[key]} is the footage itself. Give its masks instead.")
            self._masks[recording] = _matching(survey(clips[key], key), recording)
        self.identity = digest(masks.hash for masks in self._masks.values())

    def reader(self, span: Span, indices: Sequence[int]) -> Reader:
        masks = self._masks[span.recording]
        exact = clip_files(masks.path)[0].suffix.lower() in _LOSSLESS_SUFFIXES
        threshold, pictures = 0 if exact else _LOSSY_THRESHOLD, masks.read(indices)
        return lambda frame: scale_mask(
            next(pictures).max(-1) > threshold, (frame.shape[0], frame.shape[1])
        )

    def check_share(self, share: float) -> None:
        if not share:
            raise InputError(
                f"The masks in {self._source} are all empty. Draw the foreground in white on black."
            )


# `identity` is what a resumed run must share. `check_share` is given the share of pixels in masks.
Masks = MotionMasks | ImportedMasks


def _matching(masks: Recording, recording: Recording) -> Recording:
    if masks.length != recording.length:
        raise InputError(
            f"{masks.path} holds {masks.length} masks for the {recording.length} frames of "
            f"{recording.path}. Give one mask for each frame."
        )
    if masks.size != recording.size:
        found, wanted = (f"{clip.size[1]} × {clip.size[0]}" for clip in (masks, recording))
        raise InputError(
            f"The masks in {masks.path} are {found} pixels, and the frames of {recording.path} "
            f"are {wanted}. Export the masks at the frames' size."
        )
    return masks


def _key(name: str) -> str:
    """Returns a clip's name without a video's suffix."""
    path = PurePosixPath(name)
    return str(path.with_suffix("")) if path.suffix.lower() in VIDEO_SUFFIXES else name
