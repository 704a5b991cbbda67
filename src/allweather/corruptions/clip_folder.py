"""Backgrounds from a folder of videos and of frame folders, decoded once into a bounded cache."""

import contextlib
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
from allweather.media.frames import Size
from allweather.media.images import read_image
from allweather.media.recordings import clip_files, find_clips, scale_frame
from allweather.media.video import VIDEO_SUFFIXES, read_frames

log = logging.getLogger(__name__)

TEST_SHARE = 0.25
MAX_FRAMES = 1000
MAX_PIXELS = 256 * 256
MAX_CACHE_BYTES = 4 * 2**30


class ClipFolder:
    """One split of a folder's clips, in the order of their names' hashes."""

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
        # Names and sizes, so that a copy of the folder has the same hash.
        listing = [
            (self.name(number), [len(files), files[0].stat().st_size, files[-1].stat().st_size])
            for number, files in enumerate(map(_files, self._clips))
        ]
        self.hash = short_hash(ascii(listing))

    def name(self, number: int) -> str:
        clip = self._clips[number % len(self._clips)]
        return clip.name if clip == self._folder else clip.relative_to(self._folder).as_posix()

    def open(self, number: int, size: Size) -> Callable[[int], np.ndarray]:
        clip = self._clips[number % len(self._clips)]
        shrink = min(math.sqrt(MAX_PIXELS / (size[0] * size[1])), 1)
        stored = max(int(size[0] * shrink), 1), max(int(size[1] * shrink), 1)
        files = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in _files(clip)]
        frames = cached_array(ascii([files, stored]), lambda: _decode(clip, stored))
        return lambda step: scale_frame(np.asarray(frames[step % len(frames)]), size)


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
    name = clip.stem if clip.suffix.lower() in VIDEO_SUFFIXES else clip.name
    return int(short_hash(os.fsencode(name)), 16) / 16**12


def _files(clip: Path) -> list[Path]:
    return clip_files(clip)[:MAX_FRAMES]


def _decode(clip: Path, size: Size) -> np.ndarray:
    if clip.is_dir():
        return np.stack([scale_frame(read_image(file), size) for file in _files(clip)])
    return np.stack(list(itertools.islice(read_frames(clip, size), MAX_FRAMES)))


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
    except OSError as error:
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
