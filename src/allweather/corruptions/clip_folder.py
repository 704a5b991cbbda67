"""Backgrounds from a folder of videos and of frame folders, decoded once into a bounded cache."""

import contextlib
import functools
import itertools
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from allweather.core.errors import InputError
from allweather.core.files import locked_folder, replacing, short_hash
from allweather.media.clips import clip_files, find_clips
from allweather.media.frames import Size
from allweather.media.images import find_white, is_image, read_image
from allweather.media.recordings import files_hash, open_clip, scale_frame
from allweather.media.video import VIDEO_SUFFIXES

log = logging.getLogger(__name__)

TEST_SHARE = 0.25
MAX_FRAMES = 1000
MAX_PIXELS = 256 * 256
MAX_CACHE_BYTES = 4 * 2**30


class ClipFolder:
    """One split of a folder's clips, in the order of their names' hashes."""

    lone = 0

    def __init__(self, folder: Path, split: str) -> None:
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Give one of videos or frame folders.")
        self._folder = folder.resolve()
        clips = find_clips(self._folder)
        if not clips:
            raise InputError(
                f"{folder} holds no clip. Give a folder of videos ({', '.join(VIDEO_SUFFIXES)}) "
                "or of frame folders."
            )
        self._clips = _split(clips, split)
        if not self._clips:
            raise InputError(
                f"{folder} holds one clip, or copies of one, which is kept for testing. Add "
                "another, or use the split 'all'."
            )
        self.source = f"{self._folder.name}/"
        self.split = split
        self._contents: dict[Path, tuple[list[Path], str]] = {}

    @functools.cached_property
    def hash(self) -> str:
        """Follows the clips' names and bytes, so that a copy of the folder has the same."""
        listing = [(self.name(n), self._content(clip)[1]) for n, clip in enumerate(self._clips)]
        return short_hash(ascii(listing))

    def name(self, number: int) -> str:
        clip = self._clips[number % len(self._clips)]
        return clip.name if clip == self._folder else clip.relative_to(self._folder).as_posix()

    def open(self, number: int, size: Size) -> Callable[[int], np.ndarray]:
        clip = self._clips[number % len(self._clips)]
        shrink = min(math.sqrt(MAX_PIXELS / (size[0] * size[1])), 1)
        stored = max(int(size[0] * shrink), 1), max(int(size[1] * shrink), 1)
        files, content = self._content(clip)
        # With the times, a file that changes after it was hashed is not stored as the old one.
        key = ascii([content, [file.stat().st_mtime_ns for file in files], stored])
        frames = cached_array(key, lambda: _decode(clip, files, stored))
        return lambda step: scale_frame(np.asarray(frames[step % len(frames)]), size)

    def _content(self, clip: Path) -> tuple[list[Path], str]:
        """Returns the files of a clip that are played, and their hash. Each is read once."""
        if clip not in self._contents:
            files = clip_files(clip)[:MAX_FRAMES]
            self._contents[clip] = files, files_hash(files)
        return self._contents[clip]


def _split(clips: list[Path], split: str) -> list[Path]:
    """Names whose hash is in the lowest quarter test. With two names, neither side is empty."""
    places = {clip: clip for clip in clips}
    while len(set(places.values())) > 1 and len({place.name for place in places.values()}) == 1:
        places = {clip: place.parent for clip, place in places.items()}  # as in seq1/img, seq2/img
    ranks = {clip: _rank(place) for clip, place in places.items()}
    lowest, highest = min(ranks.values()), max(ranks.values())
    tests = {c for c, rank in ranks.items() if rank == lowest or rank < min(TEST_SHARE, highest)}
    chosen = {"all": set(clips), "test": tests, "train": set(clips) - tests}[split]
    return sorted(chosen, key=lambda clip: (ranks[clip], clip))


def _rank(clip: Path) -> float:
    """Hashes a name into [0, 1). Copies of a clip in other folders or formats share its side."""
    name = clip.stem if clip.suffix.lower() in VIDEO_SUFFIXES or is_image(clip) else clip.name
    return int(short_hash(os.fsencode(name)), 16) / 16**12


def _decode(clip: Path, files: list[Path], size: Size) -> np.ndarray:
    if clip.is_dir():  # its pictures may differ in size
        white = find_white(files)
        return np.stack([scale_frame(read_image(file, white), size) for file in files])
    with open_clip(clip, size) as footage:
        frames = itertools.islice(footage.frames, MAX_FRAMES)
        return np.stack([scale_frame(frame.pixels, size) for frame in frames])


def cached_array(key: str, make: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns what `make` gave for `key`, and calls it if that is not in the cache.

    Processes share the arrays through memory maps. The least recently used ones make room. If the
    cache cannot be written, the array is returned all the same.
    """
    default = platformdirs.user_cache_dir("allweather", appauthor=False)
    folder = Path(os.environ.get("ALLWEATHER_CACHE") or default).expanduser() / "arrays"
    path = folder / f"{short_hash(key, 32)}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        with contextlib.suppress(OSError):
            os.utime(path)
        return array
    array = make()
    try:
        with locked_folder(folder, wait=True), replacing(path) as scratch:
            _trim(folder, MAX_CACHE_BYTES - array.nbytes)
            np.save(scratch, array, allow_pickle=False)
    except (OSError, InputError) as error:
        log.warning("The cache cannot be written (%s). Set ALLWEATHER_CACHE to a folder.", error)
    return array


def _trim(folder: Path, room: int) -> None:
    entries = []
    for path in folder.glob("*.npy"):
        with contextlib.suppress(FileNotFoundError):
            entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
