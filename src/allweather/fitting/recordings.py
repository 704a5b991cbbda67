"""Clean recordings as an episode file: split, sampled, and scaled to one working size."""

import collections
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.memory import check_fits
from allweather.core.progress import progress
from allweather.core.seeds import derive_rng
from allweather.data.episodes import write_episodes
from allweather.fitting.masks import MOTION, ImportedMasks, Masks, MotionMasks
from allweather.media.frames import Size
from allweather.media.recordings import Recording, Span, digest, find_recordings, shrunk, spread

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.2
GAP_SECONDS = 2.0
LARGEST_GAP_SHARE = 0.05
FEWEST_FRAMES = 10
VALIDATION_FRAMES = 64


@dataclass(frozen=True)
class FootageSplit:
    """Footage that is split and checked, and not yet decoded.

    Attributes:
        training: What is learnt from.
        held_out: What validates, and is scored.
        size: The (H, W) that frames are scaled to.
        samples: Spans with the indices of their frames to store, the training ones first.
        masks: Their source, if there is one.
        config: What a resumed run must share.
    """

    training: Sequence[Span]
    held_out: Sequence[Span]
    size: Size
    samples: Sequence[tuple[Span, list[int]]]
    masks: Masks | None
    config: Mapping[str, Any]


def split_footage(
    videos: Path, mask_source: StrPath | None, side: int, max_frames: int, seed: int
) -> FootageSplit:
    """Finds the recordings and their masks, and holds a part out."""
    imported = None if mask_source is None or mask_source == MOTION else Path(mask_source)
    recordings = find_recordings(videos, apart_from=imported)
    masks: Masks | None = MotionMasks(side) if mask_source == MOTION else None
    if imported:
        masks = ImportedMasks(imported, recordings)
    training, held_out = split(recordings, seed)
    size = _working_size(training, side)
    samples = _sample(training, max_frames) + _sample(held_out, VALIDATION_FRAMES)
    count = sum(len(indices) for _, indices in samples)
    check_fits(f"{count} frames", 7 * count * size[0] * size[1], "Lower --max-frames or --size.")
    config = {
        "footage": digest(recording.hash for recording in recordings),
        "masks": masks and masks.identity,
        "size": size,
        "max_frames": max_frames,
        "seed": seed,
    }
    return FootageSplit(training, held_out, size, samples, masks, config)


def split(recordings: Sequence[Recording], seed: int) -> tuple[list[Span], list[Span]]:
    """Returns what trains and what is held out: a fifth of the recordings, or the end of one."""
    spans = [Span(recording, 0, recording.length) for recording in recordings]
    if len(spans) == 1:
        return _split_in_time(recordings[0])
    longest = max(spans, key=lambda span: span.length)  # too much of the footage to hold out
    order = [spans[i] for i in derive_rng(seed, "split").permutation(len(spans))]
    held = [span for span in order if span != longest][: max(round(HELD_OUT_SHARE * len(spans)), 1)]
    return [span for span in spans if span not in held], [span for span in spans if span in held]


def _split_in_time(recording: Recording) -> tuple[list[Span], list[Span]]:
    length = recording.length
    if length < FEWEST_FRAMES:
        raise InputError(
            f"{recording.path} is too short to hold a part out: it needs {FEWEST_FRAMES} frames, "
            f"and has {length}. Give more footage."
        )
    start = length - round(HELD_OUT_SHARE * length)
    gap = max(round(min(GAP_SECONDS * recording.fps, LARGEST_GAP_SHARE * length)), 1)
    return [Span(recording, 0, start - gap)], [Span(recording, start, length)]


def log_split(training: Sequence[Span], held_out: Sequence[Span]) -> None:
    """Says what is held out."""
    if training[0].recording == held_out[0].recording:
        log.info(
            "There is one recording, so it is split in time: frames 0 to %d train and, after a "
            "gap, %d to %d are held out. Add recordings to test on other scenes.",
            *(training[0].stop - 1, held_out[0].start, held_out[0].stop - 1),
        )
        return
    names = ", ".join(map(str, held_out[:5])) + (", ..." if len(held_out) > 5 else "")
    total = len(training) + len(held_out)
    log.info("Holding out %d of %d recordings: %s.", len(held_out), total, names)


def _working_size(spans: Sequence[Span], side: int) -> Size:
    """Returns the (H, W) that most frames have, once scaled down to `side` on the short side."""
    counts: collections.Counter[Size] = collections.Counter()
    for span in spans:
        counts[shrunk(span.recording.size, side)] += span.length
    return counts.most_common(1)[0][0]


def write_frames(path: Path, footage: FootageSplit, header: Mapping[str, Any]) -> None:
    """Writes evenly spread frames of each span as an episode, with the split in the header."""
    size, masks, samples = footage.size, footage.masks, footage.samples
    count = sum(len(indices) for _, indices in samples)
    layout = {
        "recordings": [span.recording.name for span, _ in samples],
        "held_out": [i for i, (span, _) in enumerate(samples) if span in footage.held_out],
    }
    share = 0.0
    with write_episodes(path, {**header, **layout}) as add, progress("Sampling", count) as bar:
        for span, indices in samples:
            # A recording of another shape is scaled to cover the working size, and cut to it.
            height, width = span.recording.size
            scale = max(size[0] / height, size[1] / width)
            cover = round(scale * height), round(scale * width)
            top, left = (cover[0] - size[0]) // 2, (cover[1] - size[1]) // 2
            middle = np.s_[top : top + size[0], left : left + size[1]]
            frames, found = [], []
            read_mask = masks.reader(span, indices) if masks else None
            for frame in span.recording.read(indices, cover):
                frames.append(frame[middle].copy())
                if read_mask:
                    found.append(read_mask(frame)[middle])
                bar.advance()
            add({"frames": np.stack(frames)} | ({"masks": np.stack(found)} if found else {}))
            share += sum(mask.mean() for mask in found) / count
        if masks:
            masks.check_share(share)


def _sample(spans: Sequence[Span], count: int) -> list[tuple[Span, list[int]]]:
    places = zip(spans, spread([span.length for span in spans], count), strict=True)
    return [(span, [span.start + i for i in offsets]) for span, offsets in places if offsets]
