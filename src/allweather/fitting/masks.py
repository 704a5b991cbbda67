"""Foreground masks for recordings, from a mask video or frame folder of the same name."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from allweather.core.errors import InputError
from allweather.media.recordings import Recording, clip_files, named_clips, survey
from allweather.media.video import VIDEO_SUFFIXES

_LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
_LOSSY_THRESHOLD = 63  # over a codec's ringing, and under the darkest colour of DAVIS's palette


def find_masks(source: Path, recordings: Sequence[Recording]) -> dict[Recording, Recording]:
    """Returns each recording's masks, which match it in length and in size."""
    clips = {_key(name): clip for name, clip in named_clips(source).items()}
    if len(clips) == len(recordings) == 1:
        clips = {_key(recordings[0].name): clips.popitem()[1]}
    matches = {}
    for recording in recordings:
        if (key := _key(recording.name)) not in clips:
            raise InputError(
                f"{source} holds no masks for {recording.name}. Add a video or a frame folder "
                f"named {key}, or drop --masks."
            )
        if clips[key].samefile(recording.path):
            raise InputError(f"{clips[key]} is the footage itself. Give its masks instead.")
        masks = survey(clips[key], key)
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
        matches[recording] = masks
    return matches


def read_masks(masks: Recording, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """Yields (H, W) bool masks. Black is background."""
    exact = clip_files(masks.path)[0].suffix.lower() in _LOSSLESS_SUFFIXES
    for picture in masks.read(indices):
        yield picture.max(-1) > (0 if exact else _LOSSY_THRESHOLD)


def _key(name: str) -> str:
    """Returns a clip's name without a video's suffix."""
    path = PurePosixPath(name)
    return str(path.with_suffix("")) if path.suffix.lower() in VIDEO_SUFFIXES else name
