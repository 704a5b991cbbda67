"""Clean recordings as an episode file: runs of consecutive frames, with any masks."""

import collections
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.machine import check_fits
from allweather.core.progress import progress
from allweather.data.episodes import EpisodeFile, write_episodes
from allweather.fitting.holdout import split
from allweather.fitting.sizes import common_sizes, cut_to, largest_size, nearest_size
from allweather.media import recordings as media
from allweather.media.clips import clip_files, named_clips
from allweather.media.frames import Size
from allweather.media.masks import read_masks
from allweather.media.recordings import Recording, Span, clip_key

log = logging.getLogger(__name__)

DEFAULT_SIDE = 480
DEFAULT_FRAMES = 2000
DEFAULT_PIXELS = 2**28  # 0.75 GiB of frames
RUN_LENGTH = 12
VALIDATION_FRAMES = 96
VALIDATION_RUN_LENGTH = 8
LARGEST_MOVING_SHARE = 0.5
LARGEST_MASK_SHARE = 0.999
MOTION_THRESHOLD = 25
MEDIAN_FRAMES = 31
MEDIAN_SIDE = 288


class FootageSplit:
    """Footage with a part held out, checked and not yet decoded. The arguments are `fit`'s.

    Attributes:
        side: The short side that frames are scaled down to, or None if none are.
        size: The (H, W) of the largest frames that are stored.
        description: What is held out, and what is scaled or left out unasked.
        config: What a resumed run must share.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        masks: StrPath | None,
        side: int | None,
        max_frames: int | None,
        seed: int,
    ) -> None:
        folder = mask_folder(masks)
        self._mask_source = masks
        self._masks = _find_masks(folder, recordings) if folder else {}
        self.training, self.held_out, self.description = split(recordings, seed)

        limit = side or DEFAULT_SIDE
        self.side = limit if any(min(each.size) > limit for each in recordings) else None
        if self.side and not side:
            self.description += f" Frames are scaled down to a short side of {limit} (--size)."
        self._sizes = self._choose_sizes(recordings)

        total = sum(span.length for span in self.training)
        affordable = max(DEFAULT_PIXELS * total // self._pixels(self.training), 2)
        max_frames = max_frames or min(DEFAULT_FRAMES, affordable)
        self._runs = self._sample(self.training, max_frames, RUN_LENGTH)
        if (count := sum(run.length for runs in self._runs.values() for run in runs)) < total:
            self.description += f" It learns from {count} of {total} frames (--max-frames)."
        self._runs |= self._sample(self.held_out, VALIDATION_FRAMES, VALIDATION_RUN_LENGTH)
        stored = [run for runs in self._runs.values() for run in runs]
        self.size = largest_size(self._sizes[run.recording] for run in stored)
        self._count = sum(run.length for run in stored)
        needed = 7 * self._pixels(stored)
        check_fits(f"{self._count} frames", needed, "Lower --max-frames or --size.")

        hashes = (media.files_hash(clip_files(clip)) for clip in self._masks.values())
        self.config = {
            "footage": media.digest(recording.hash for recording in recordings),
            "masks": media.digest(hashes) if folder else masks,
            "size": self.size,
            "max_frames": max_frames,
            "seed": seed,
            "held_out": media.digest(f"{s.recording.hash} {s.start}" for s in self.held_out),
        }

    def write(self, path: Path, **header: Any) -> None:
        """Writes each run as an episode, with the split in the header."""
        stored = [(span, run) for span, runs in self._runs.items() for run in runs]
        held_out = set(self.held_out)
        header["recordings"] = [run.recording.name for _, run in stored]
        header["starts"] = [run.start for _, run in stored]
        header["held_out"] = [i for i, (span, _) in enumerate(stored) if span in held_out]
        share = 0.0
        with write_episodes(path, header) as add, progress("Sampling", self._count) as bar:
            for span, runs in self._runs.items():
                rows = self._rows(span)
                for run in runs:
                    images = collections.defaultdict(list)
                    for row in itertools.islice(rows, run.length):
                        for name, image in row.items():
                            images[name].append(image)
                        bar.advance()
                    add({name: np.stack(column) for name, column in images.items()})
                    share += sum(mask.mean() for mask in images["masks"]) / self._count
            self._check_mask_share(share)

    def check_unseen(self, path: Path) -> None:
        """Refuses a file of an earlier release that trains on what is held out now."""
        header = EpisodeFile(path).header
        if "starts" in header or len({s.recording for s in self.training + self.held_out}) == 1:
            return
        learnt = {n for i, n in enumerate(header["recordings"]) if i not in header["held_out"]}
        if seen := learnt & {span.recording.name for span in self.held_out}:
            raise InputError(
                f"The fit in {path.parent} learnt from {min(seen)}, which is now held out with the "
                "rest of its episode, so it cannot be scored. Choose another output folder."
            )

    def _sample(self, spans: Sequence[Span], count: int, length: int) -> dict[Span, list[Span]]:
        return sample_runs(spans, count, length)

    def _choose_sizes(self, recordings: Sequence[Recording]) -> dict[Recording, Size]:
        counts: collections.Counter[Size] = collections.Counter()
        for span in self.training:
            counts[media.shrunk(span.recording.size, self.side)] += span.length
        sizes = common_sizes(counts)
        return {r: nearest_size(media.shrunk(r.size, self.side), sizes) for r in recordings}

    def _pixels(self, spans: Sequence[Span]) -> int:
        return sum(span.length * math.prod(self._sizes[span.recording]) for span in spans)

    def _rows(self, span: Span) -> Iterator[Mapping[str, np.ndarray]]:
        """Yields each frame of a span's runs, and its mask, in one pass over the recording."""
        recording = span.recording
        cover, middle = cut_to(recording.size, self._sizes[recording])
        indices = [i for run in self._runs[span] for i in range(run.start, run.stop)]
        frames = recording.read(indices, cover)
        if self._masks:
            chosen = set(indices)
            masks = (m for i, m in enumerate(read_masks(self._masks[recording])) if i in chosen)
            for frame, mask in zip(frames, masks, strict=True):
                yield {"frames": frame[middle], "masks": media.scale_mask(mask, cover)[middle]}
        elif self._mask_source:
            background = Background(span, self.side)
            for frame in frames:
                mask = ndimage.median_filter(background.moving(frame), 3)  # drops specks
                yield {"frames": frame[middle], "masks": mask[middle]}
        else:
            yield from ({"frames": frame[middle]} for frame in frames)

    def _check_mask_share(self, share: float) -> None:
        if self._masks and not 0 < share <= LARGEST_MASK_SHARE:
            fault = "cover every pixel" if share else "are all empty"
            raise InputError(
                f"The masks in {self._mask_source} {fault}. Draw the foreground in white on black."
            )
        if self._mask_source == "motion" and not 0 < share <= LARGEST_MOVING_SHARE:
            raise InputError(
                "Masks from motion need a fixed camera with something moving before it, and "
                f"{share:.0%} of this footage's pixels move. Import masks, or drop --masks."
            )


def mask_folder(masks: StrPath | None) -> Path | None:
    return None if masks is None or masks == "motion" else Path(masks)


def sample_runs(spans: Sequence[Span], count: int, length: int) -> dict[Span, list[Span]]:
    """Returns the runs to store of each span. Those that touch are joined."""
    if sum(span.length for span in spans) <= count:
        return {span: [span] for span in spans}
    samples = {}
    for span, (first, *rest) in media.spread_runs(spans, count, length).items():
        samples[span] = joined = [first]
        for run in rest:
            start = joined.pop().start if run.start == joined[-1].stop else run.start
            joined.append(run._replace(start=start))
    return samples


def _find_masks(source: Path, recordings: Sequence[Recording]) -> dict[Recording, Path]:
    """Returns each recording's masks, which match it in length and in size."""
    clips = {clip_key(name): clip for name, clip in named_clips(source).items()}
    if len(clips) == len(recordings) == 1:
        clips = {clip_key(recordings[0].name): clips.popitem()[1]}
    if any(recording.length == 1 for recording in recordings):  # a photograph's mask is an image
        images = (file for clip in clips.values() if clip.is_dir() for file in clip_files(clip))
        clips = {clip_key(file.relative_to(source).as_posix()): file for file in images} | clips
    matches = {}
    for recording in recordings:
        if (key := clip_key(recording.name)) not in clips:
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
