"""Backgrounds from a folder of videos and of frame folders, decoded once into a bounded cache."""

import functools
import hashlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from allweather.core.cache import cached_array
from allweather.core.errors import InputError
from allweather.core.frames import Size
from allweather.core.images import IMAGE_ENDINGS, natural_key, read_image
from allweather.core.video import VIDEO_ENDINGS, read_frames

TEST_SHARE = 0.25
MAX_FRAMES = 1000
MAX_PIXELS = 256 * 256


class Footage:
    """One split of a folder's clips, in the order of their names' hashes."""

    def __init__(self, folder: Path, split: str) -> None:
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Give one of videos or frame folders.")
        self._folder = folder.resolve()
        clips = _find_clips(self._folder)
        if not clips:
            raise InputError(
                f"{folder} holds no clip. Give a folder of videos ({', '.join(VIDEO_ENDINGS)}) "
                "or of frame folders."
            )
        self._clips = _split(clips, split)
        if not self._clips:
            raise InputError(
                f"{folder} holds one clip, or copies of one, which is kept for testing. Add "
                "another, or use the split 'all'."
            )
        self.source, self.split = f"{self._folder.name}/", split
        # Names and sizes, so that a copy of the folder has the same hash.
        sizes = [_fingerprint(clip) for clip in self._clips]
        listing = [(self.name(number), size) for number, size in enumerate(sizes)]
        self.hash = hashlib.sha256(ascii(listing).encode()).hexdigest()[:12]

    def name(self, number: int) -> str:
        clip = self._clips[number % len(self._clips)]
        return clip.name if clip == self._folder else clip.relative_to(self._folder).as_posix()

    def open(self, number: int, size: Size) -> "_Loop":
        clip = self._clips[number % len(self._clips)]
        shrink = min(math.sqrt(MAX_PIXELS / (size[0] * size[1])), 1)
        stored = max(int(size[0] * shrink), 1), max(int(size[1] * shrink), 1)
        files = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in _files(clip)]
        frames = cached_array(ascii([files, stored]), functools.partial(_decode, clip, stored))
        return _Loop(frames, size)


class _Loop:
    def __init__(self, frames: np.ndarray, size: Size) -> None:
        self._frames, self._size = frames, size

    def __call__(self, step: int) -> np.ndarray:
        return _fit(np.asarray(self._frames[step % len(self._frames)]), self._size)


def _find_clips(folder: Path) -> list[Path]:
    clips, seen = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        here = Path(root)
        if (real := here.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        # DAVIS keeps its segmentation masks in frame folders under Annotations.
        folders[:] = sorted(f for f in folders if not f.startswith((".", "Annotations")))
        files = [here / name for name in names if not name.startswith(".")]
        videos = [file for file in files if file.suffix.lower() in VIDEO_ENDINGS]
        # Pictures beside videos or other folders are thumbnails, not a clip.
        is_clip = not videos and not folders and any(map(_is_image, files))
        clips += [here] if is_clip else videos
    return clips


def _split(clips: list[Path], split: str) -> list[Path]:
    """Names whose hash is in the lowest quarter test. With two names, neither side is empty."""
    places = {clip: clip for clip in clips}
    while len(set(places.values())) > 1 and len({place.name for place in places.values()}) == 1:
        places = {clip: place.parent for clip, place in places.items()}  # as in seq1/img, seq2/img
    ranks = {clip: _rank(place) for clip, place in places.items()}
    lowest, highest = min(ranks.values()), max(ranks.values())
    chosen = []
    for clip in sorted(clips, key=lambda clip: (ranks[clip], clip)):
        is_test = ranks[clip] == lowest or ranks[clip] < min(TEST_SHARE, highest)
        if split == "all" or is_test == (split == "test"):
            chosen.append(clip)
    return chosen


def _rank(clip: Path) -> float:
    """Hashes a name into [0, 1). Copies of a clip in other folders or formats share its side."""
    name = clip.stem if clip.suffix.lower() in VIDEO_ENDINGS else clip.name
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:6]) / 2**48


def _fingerprint(clip: Path) -> list[int]:
    """The number of files, and the bytes of the first and the last."""
    files = _files(clip)
    return [len(files), files[0].stat().st_size, files[-1].stat().st_size]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_ENDINGS and not path.name.startswith(".")


def _files(clip: Path) -> list[Path]:
    if not clip.is_dir():
        return [clip]
    return sorted(filter(_is_image, clip.iterdir()), key=natural_key)[:MAX_FRAMES]


def _decode(clip: Path, size: Size) -> np.ndarray:
    frames: Iterator[np.ndarray]
    if clip.is_dir():
        frames = (_fit(read_image(file), size) for file in _files(clip))
    else:
        frames = read_frames(clip, size)
    return np.stack(list(itertools.islice(frames, MAX_FRAMES)))


def _fit(frame: np.ndarray, size: Size) -> np.ndarray:
    if frame.shape[:2] == size:
        return frame
    return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR))
