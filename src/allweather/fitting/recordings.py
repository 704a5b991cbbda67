"""Clean recordings as an episode file: split, sampled, and scaled to one working size."""

import collections
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core.errors import InputError
from allweather.core.memory import check_fits
from allweather.core.progress import progress
from allweather.core.seeds import derive_rng
from allweather.data.episodes import write_episodes
from allweather.fitting.masks import Masks
from allweather.media.frames import Size
from allweather.media.recordings import Recording, Span, shrunk, spread

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.2
GAP_SECONDS = 2.0
LARGEST_GAP_SHARE = 0.05
FEWEST_FRAMES = 10
VALIDATION_FRAMES = 64


def split(recordings: Sequence[Recording], seed: int) -> tuple[list[Span], list[Span]]:
    """Returns what trains and what is held out: a fifth of the recordings, or the end of one."""
    spans = [Span(recording, 0, recording.length) for recording in recordings]
    if len(spans) == 1:
        return _split_in_time(recordings[0])
    longest = max(spans, key=lambda span: span.length)  # too much of the footage to hold out
    order = [spans[i] for i in derive_rng(seed, "split").permutation(len(spans))]
    held = [span for span in order if span != longest][: max(round(HELD_OUT_SHARE * len(spans)), 1)]
    names = ", ".join([*map(str, held[:5])] + ["..."] * (len(held) > 5))
    log.info("Holding out %d of %d recordings: %s.", len(held), len(spans), names)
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
    log.info(
        "There is one recording, so it is split in time: frames 0 to %d train and, after a gap, "
        "%d to %d are held out. Add recordings to test on other scenes.",
        *(start - gap - 1, start, length - 1),
    )
    return [Span(recording, 0, start - gap)], [Span(recording, start, length)]


def working_size(spans: Sequence[Span], side: int) -> Size:
    """Returns the (H, W) that most frames have, once scaled down to `side` on the short side."""
    counts: collections.Counter[Size] = collections.Counter()
    for span in spans:
        counts[shrunk(span.recording.size, side)] += span.length
    return counts.most_common(1)[0][0]


def write_frames(
    path: Path,
    training: Sequence[Span],
    held_out: Sequence[Span],
    size: Size,
    max_frames: int,
    masks: Masks | None,
    header: Mapping[str, Any],
) -> None:
    """Writes evenly spread frames of each span as an episode, with the split in the header."""
    train, held = _sample(training, max_frames), _sample(held_out, VALIDATION_FRAMES)
    count = sum(len(indices) for _, indices in train + held)
    check_fits(f"{count} frames", 7 * count * size[0] * size[1], "Lower --max-frames or --size.")
    layout = {
        "recordings": [span.recording.name for span, _ in train + held],
        "held_out": list(range(len(train), len(train + held))),
    }
    share = 0.0
    with write_episodes(path, {**header, **layout}) as add, progress("Sampling", count) as bar:
        for span, indices in train + held:
            # A recording of another shape is scaled to cover the working size, and cut to it.
            height, width = span.recording.size
            scale = max(size[0] / height, size[1] / width)
            cover = round(scale * height), round(scale * width)
            top, left = (cover[0] - size[0]) // 2, (cover[1] - size[1]) // 2
            middle = np.s_[top : top + size[0], left : left + size[1]]
            frames, found = [], []
            regions = masks.reader(span, indices) if masks else None
            for frame in span.recording.read(indices, cover):
                frames.append(frame[middle].copy())
                found += [regions(frame)[middle]] if regions else []
                bar.advance()
            add({"frames": np.stack(frames)} | ({"masks": np.stack(found)} if found else {}))
            share += sum(mask.mean() for mask in found) / count
        if masks:
            masks.check_share(share)


def _sample(spans: Sequence[Span], count: int) -> list[tuple[Span, list[int]]]:
    places = zip(spans, spread([span.length for span in spans], count), strict=True)
    return [(span, [span.start + place for place in own]) for span, own in places if own]
