"""Surveying videos and frame folders, and reading chosen frames of them."""

import collections
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from allweather.core.errors import InputError
from allweather.core.files import file_hash, short_hash
from allweather.core.progress import progress
from allweather.media.clips import clip_files, named_clips
from allweather.media.footage import Footage, check_min_side
from allweather.media.frames import Size
from allweather.media.images import (
    IMAGE_SUFFIXES,
    find_white,
    is_animation,
    is_image,
    read_animation,
    read_image,
    read_sequence,
)
from allweather.media.video import VIDEO_SUFFIXES, open_video

log = logging.getLogger(__name__)

FOLDER_FPS = 10.0
STRAY_SHARE = 0.1


class Recording(NamedTuple):
    """A video, a folder of frames or a photograph, which has been read through once.

    Attributes:
        name: Its path within the folder that was searched, or else its own name.
        length: The number of frames that can be decoded.
        size: (H, W) of each, upright.
        fps: Frames a second. A folder's is taken to be `FOLDER_FPS`.
        white: The value of white, if it is made of images of more than 8 bits.
        decode: Yields its frames, where they are only a part of the file, as in a dataset.
    """

    path: Path
    name: str
    length: int
    size: Size
    fps: float
    hash: str
    white: int | None = None
    decode: Callable[[], Iterator[np.ndarray]] | None = None

    def read(self, indices: Iterable[int], size: Size | None = None) -> Iterator[np.ndarray]:
        """Yields the frames at rising indices as (H, W, 3) uint8, scaled to `size` if given."""
        if self.path.is_dir() or (self.length == 1 and is_image(self.path)):
            files = clip_files(self.path)
            for index in indices:
                yield scale_frame(read_image(files[index], self.white), size or self.size)
            return
        frames = enumerate(self.decode() if self.decode else self._decode_clip(size))
        for index in indices:
            pixels = next(frame for position, frame in frames if position == index)
            yield scale_frame(pixels, size or self.size)

    def _decode_clip(self, size: Size | None) -> Iterator[np.ndarray]:
        with open_clip(self.path, size, self.white) as footage:
            yield from (frame.pixels for frame in footage.frames)


class Span(NamedTuple):
    """Consecutive frames of a recording, from `start` to just before `stop`."""

    recording: Recording
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        if self.length == self.recording.length:
            return self.recording.name
        return f"frames {self.start} to {self.stop - 1} of {self.recording.name}"


def open_clip(
    path: Path, size: Size | None = None, white: int | None = None
) -> AbstractContextManager[Footage]:
    """Opens a frame folder, an animation or a video. Only a video is scaled to `size`."""
    if path.is_dir():
        return nullcontext(read_sequence(clip_files(path), FOLDER_FPS, white))
    return nullcontext(read_animation(path, white)) if is_image(path) else open_video(path, size)


def find_recordings(source: Path, apart_from: Path | None = None) -> list[Recording]:
    """Surveys a video, or the clips under a folder but not under `apart_from`.

    A bad one among good ones is skipped.
    """
    clips = named_clips(source)
    if apart_from and not source.resolve().is_relative_to(other := apart_from.resolve()):
        clips = {n: clip for n, clip in clips.items() if not clip.resolve().is_relative_to(other)}
    found = []
    errors = []
    with progress("Reading the footage", max(len(clips), 1)) as bar:
        for name, clip in clips.items():
            try:
                found.append(survey(clip, name))
            except InputError as error:
                if clip.is_dir() and (photographs := _survey_photographs(clip, source)):
                    found += photographs
                elif clip == source and len(clips) == 1:
                    raise
                else:
                    errors.append(error)
            bar.advance()
    if not found:
        fix = f"Give a folder of videos ({', '.join(VIDEO_SUFFIXES[:5])}, ...) or of frame folders."
        raise InputError(f"{source} holds no readable video. {errors[0] if errors else fix}")
    for skipped in errors:
        log.warning("Skipped a recording: %s", skipped)
    return found


def survey(path: Path, name: str) -> Recording:
    """Decodes a whole clip, because headers can be wrong about its length."""
    files = clip_files(path)
    if is_image(path) and not path.is_dir() and not is_animation(path):
        raise InputError(f"{path} is an image. Give a video, or the folder that holds the frames.")
    white = find_white(files) if is_image(files[0]) else None
    with open_clip(path, white=white) as footage:
        shapes = [frame.pixels.shape for frame in footage.frames]
    for text in footage.warnings:
        log.warning("%s: %s.", path, text)
    height, width, _ = shapes[0]
    check_min_side(path, width, height)
    fps = float(footage.fps)
    return Recording(path, name, len(shapes), (height, width), fps, files_hash(files), white)


def _survey_photographs(folder: Path, source: Path) -> list[Recording]:
    """Returns each image as a recording, if they differ in size by more than a few stray frames."""
    found = []
    errors = []
    for path in clip_files(folder):
        try:
            white = find_white([path])
            height, width, _ = read_image(path, white).shape
            check_min_side(path, width, height)
        except InputError as error:
            errors.append(error)
            continue
        name = path.relative_to(source).as_posix()
        found.append(Recording(path, name, 1, (height, width), FOLDER_FPS, file_hash(path), white))
    sizes = collections.Counter(photograph.size for photograph in found)
    are_turned = any(height != width and (width, height) in sizes for height, width in sizes)
    if not are_turned and max(sizes.values(), default=0) >= (1 - STRAY_SHARE) * len(found):
        return []
    log.info("The images in %s differ in size, so each is taken as a photograph.", folder)
    for skipped in errors:
        log.warning("Skipped a photograph: %s", skipped)
    return found


def clip_key(name: str) -> str:
    """Returns a clip's name without a file's suffix, or "." for the searched folder's own."""
    if name.endswith("/"):
        return "."
    path = PurePosixPath(name)
    is_file = path.suffix.lower() in (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES)
    return str(path.with_suffix("")) if is_file else name


def files_hash(files: Iterable[Path]) -> str:
    """Returns 12 hex digits that stand for the content of a clip's files, in order."""
    return digest(map(file_hash, files))


def digest(parts: Iterable[str]) -> str:
    """Returns 12 hex digits that stand for several hashes or names, in order."""
    return short_hash(ascii(list(parts)))


def spread(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Picks up to `count` places evenly along several lengths, and lists those within each.

    >>> spread([4, 8], 3)
    [[2], [2, 6]]
    """
    total = sum(lengths)
    edges = [0, *itertools.accumulate(lengths)]
    count = min(count, total)
    places = (2 * np.arange(count) + 1) * total // (2 * count)
    parts = np.split(places, np.searchsorted(places, edges[1:-1]))
    return [(part - edge).tolist() for part, edge in zip(parts, edges, strict=False)]


def spread_runs(spans: Sequence[Span], count: int, length: int) -> dict[Span, list[Span]]:
    """Cuts spans into runs of `length` frames, and picks evenly among them up to `count` frames."""
    length = min(length, count)
    pieces = [max(span.length // length, 1) for span in spans]
    frames = sum(n * min(length, span.length) for n, span in zip(pieces, spans, strict=True))
    number = min(count, frames) * sum(pieces) // frames
    while True:
        runs = {}
        for span, places in zip(spans, spread(pieces, number), strict=True):
            if starts := [span.start + length * place for place in places]:
                runs[span] = [Span(span.recording, i, min(i + length, span.stop)) for i in starts]
        if sum(run.length for some in runs.values() for run in some) <= count:
            return runs
        number -= 1  # short spans had lowered the mean length


def shrunk(size: Size, side: int | None) -> Size:
    """Returns (H, W) scaled down, never up, so that the shorter one is `side`."""
    scale = min(side / min(size), 1) if side else 1
    return round(size[0] * scale), round(size[1] * scale)


def scale_frame(frame: np.ndarray, size: Size) -> np.ndarray:
    """Scales an (H, W, 3) or (H, W) uint8 frame bilinearly, averaging where it shrinks.

    It is for large decoded frames. `resize_frames` works in floats, and rounds differently.
    """
    if frame.shape[:2] == size:
        return frame
    return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR))


def scale_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Scales an (H, W) bool mask."""
    return scale_frame(np.uint8(255) * mask, size) > 127
