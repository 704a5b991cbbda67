"""Clean recordings as an episode file: split, sampled, masked, and scaled to one working size."""

import collections
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from scipy import ndimage

from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.machine import check_fits
from allweather.core.progress import progress
from allweather.core.seeds import derive_rng
from allweather.data.episodes import write_episodes
from allweather.media import recordings as media
from allweather.media.clips import clip_files, named_clips
from allweather.media.frames import Size
from allweather.media.images import IMAGE_SUFFIXES
from allweather.media.masks import read_masks
from allweather.media.recordings import Recording, Span
from allweather.media.video import VIDEO_SUFFIXES

HELD_OUT_SHARE = 0.2
GAP_SECONDS = 2.0
LARGEST_GAP_SHARE = 0.05
LARGEST_MOVING_SHARE = 0.5
LARGEST_MASK_SHARE = 0.999
FEWEST_FRAMES = 10
VALIDATION_FRAMES = 64
MOTION_THRESHOLD = 25
MEDIAN_FRAMES = 31
MEDIAN_SIDE = 288


class FootageSplit:
    """Footage with a part held out, checked and not yet decoded. The arguments are `fit`'s.

    Attributes:
        size: The (H, W) that most training frames have once scaled down, and that all are given.
        config: What a resumed run must share.
    """

    def __init__(
        self, videos: Path, masks: StrPath | None, side: int, max_frames: int, seed: int
    ) -> None:
        folder = None if masks is None or masks == "motion" else Path(masks)
        recordings = media.find_recordings(videos, apart_from=folder)
        self._mask_source, self._side = masks, side
        self._masks = _find_masks(folder, recordings) if folder else {}
        self.training, self.held_out, self.description = split(recordings, seed)
        sizes: collections.Counter[Size] = collections.Counter()
        for span in self.training:
            sizes[media.shrunk(span.recording.size, side)] += span.length
        self.size = sizes.most_common(1)[0][0]
        self._samples = _sample(self.training, max_frames)
        self._samples |= _sample(self.held_out, VALIDATION_FRAMES)
        self._count = sum(map(len, self._samples.values()))
        needed = 7 * self._count * self.size[0] * self.size[1]
        check_fits(f"{self._count} frames", needed, "Lower --max-frames or --size.")
        hashes = (media.files_hash(clip_files(clip)) for clip in self._masks.values())
        self.config = {
            "footage": media.digest(recording.hash for recording in recordings),
            "masks": media.digest(hashes) if folder else masks,
            "size": self.size,
            "max_frames": max_frames,
            "seed": seed,
        }

    def write(self, path: Path, **header: Any) -> None:
        """Writes evenly spread frames of each span as an episode, with the split in the header."""
        size, count, share = self.size, self._count, 0.0
        header["recordings"] = [span.recording.name for span in self._samples]
        header["held_out"] = [i for i, span in enumerate(self._samples) if span in self.held_out]
        with write_episodes(path, header) as add, progress("Sampling", count) as bar:
            for span, indices in self._samples.items():
                # A recording of another shape is scaled to cover the working size, and cut to it.
                height, width = span.recording.size
                scale = max(size[0] / height, size[1] / width)
                cover = round(scale * height), round(scale * width)
                top, left = (cover[0] - size[0]) // 2, (cover[1] - size[1]) // 2
                middle = np.s_[top : top + size[0], left : left + size[1]]
                frames = []
                for frame in span.recording.read(indices, cover):
                    frames.append(frame)
                    bar.advance()
                columns = {"frames": np.stack([frame[middle] for frame in frames])}
                if self._mask_source:
                    masks = self._masks_of(span, frames, cover)
                    columns["masks"] = np.stack([mask[middle] for mask in masks])
                    share += columns["masks"].mean() * len(frames) / count
                add(columns)
            if self._masks and not 0 < share <= LARGEST_MASK_SHARE:
                fault = "cover every pixel" if share else "are all empty"
                raise InputError(
                    f"The masks in {self._mask_source} {fault}. Draw the foreground in white on "
                    "black."
                )
            if self._mask_source == "motion" and not 0 < share <= LARGEST_MOVING_SHARE:
                raise InputError(
                    "Masks from motion need a fixed camera with something moving before it, and "
                    f"{share:.0%} of this footage's pixels move. Import masks, or drop --masks."
                )

    def _masks_of(self, span: Span, frames: Sequence[np.ndarray], size: Size) -> list[np.ndarray]:
        if self._masks:
            masks, chosen = read_masks(self._masks[span.recording]), set(self._samples[span])
            return [media.scale_mask(mask, size) for i, mask in enumerate(masks) if i in chosen]
        background = Background(span, self._side)
        return [ndimage.median_filter(background.moving(f), 3) for f in frames]  # drops specks


def split(recordings: Sequence[Recording], seed: int) -> tuple[list[Span], list[Span], str]:
    """Holds out a fifth of the recordings, or the end of one.

    Returns:
        What trains, what is held out, and a sentence that says so.
    """
    if len(recordings) == 1:
        return _split_in_time(recordings[0])
    spans = [Span(recording, 0, recording.length) for recording in recordings]
    longest = max(spans, key=lambda span: span.length)  # too much of the footage to hold out
    order = [spans[i] for i in derive_rng(seed, "split").permutation(len(spans))]
    held = [span for span in order if span != longest][: max(round(HELD_OUT_SHARE * len(spans)), 1)]
    held.sort(key=spans.index)
    names = ", ".join(map(str, held[:5])) + (", ..." if len(held) > 5 else "")
    description = f"Holding out {len(held)} of {len(spans)} recordings: {names}."
    return [span for span in spans if span not in held], held, description


def _split_in_time(recording: Recording) -> tuple[list[Span], list[Span], str]:
    length = recording.length
    if length < FEWEST_FRAMES:
        raise InputError(
            f"{recording.path} is too short to hold a part out: it needs {FEWEST_FRAMES} frames, "
            f"and has {length}. Give more footage."
        )
    start = length - round(HELD_OUT_SHARE * length)
    stop = start - max(round(min(GAP_SECONDS * recording.fps, LARGEST_GAP_SHARE * length)), 1)
    description = (
        f"There is one recording, so it is split in time: frames 0 to {stop - 1} train and, after "
        f"a gap, {start} to {length - 1} are held out. Add recordings to test on other scenes."
    )
    return [Span(recording, 0, stop)], [Span(recording, start, length)], description


def _sample(spans: Sequence[Span], count: int) -> dict[Span, list[int]]:
    """Returns the indices of the frames to store."""
    places = zip(spans, media.spread([span.length for span in spans], count), strict=True)
    return {span: [span.start + i for i in offsets] for span, offsets in places if offsets}


def _find_masks(source: Path, recordings: Sequence[Recording]) -> dict[Recording, Path]:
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
        _check_masks(clips[key], recording)
        matches[recording] = clips[key]
    return matches


def _check_masks(masks: Path, recording: Recording) -> None:
    sizes = [mask.shape for mask in read_masks(masks)]
    if len(sizes) != recording.length:
        raise InputError(
            f"{masks} holds {len(sizes)} masks for the {recording.length} frames of "
            f"{recording.path}. Give one mask for each frame."
        )
    if others := set(sizes) - {recording.size}:
        found, wanted = (f"{size[1]} × {size[0]}" for size in (min(others), recording.size))
        raise InputError(
            f"The masks in {masks} are {found} pixels, and the frames of {recording.path} "
            f"are {wanted}. Export the masks at the frames' size."
        )


def _key(name: str) -> str:
    """Returns a clip's name without a file's suffix, or "." for the searched folder's own."""
    if name.endswith("/"):
        return "."
    path = PurePosixPath(name)
    is_file = path.suffix.lower() in (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES)
    return str(path.with_suffix("")) if is_file else name


class Background:
    """The median of frames spread over a span: all that could be memorised of a fixed view.

    It is kept at no more than `MEDIAN_SIDE` on the short side, to bound the memory.
    """

    def __init__(self, span: Span, side: int | None = None) -> None:
        self._size = media.shrunk(span.recording.size, min(side or MEDIAN_SIDE, MEDIAN_SIDE))
        indices = (span.start + place for place in media.spread([span.length], MEDIAN_FRAMES)[0])
        self._median = np.median(list(span.recording.read(indices, self._size)), axis=0)

    def moving(self, frame: np.ndarray) -> np.ndarray:
        """Returns (H, W) bool: where a channel is over `MOTION_THRESHOLD` from the median."""
        distance = np.abs(media.scale_frame(frame, self._size) - self._median).max(-1)
        return media.scale_mask(distance > MOTION_THRESHOLD, (frame.shape[0], frame.shape[1]))
