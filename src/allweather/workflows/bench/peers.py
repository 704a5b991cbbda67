"""The operators of VDCS beside their nearest transforms in albumentations, uint8 to uint8.

Those do like work at a like strength, but not by the same formulas. Its fog does other work than
haze, and is left out.
"""

import functools
import importlib
import os
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from allweather.core.errors import InputError
from allweather.corruptions.generator import GeneratedClips
from allweather.corruptions.operators import corrupt
from allweather.media.frames import Size
from allweather.workflows.bench.timing import Timer, Timing

PEER = "albumentations"
BATCHES = {(84, 84): 16, (480, 640): 1}


def peer_timings(ms: Timer) -> list[Iterator[Timing]]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it goes online
    try:
        peer = importlib.import_module(PEER)
    except ImportError:
        raise InputError(
            f"This needs {PEER}. Install it in a scratch environment, since it brings in OpenCV."
        ) from None
    importlib.import_module("cv2").setNumThreads(1)
    return [_at_size(ms, peer, size, count) for size, count in BATCHES.items()]


def _transforms(peer: Any, size: Size) -> dict[str, Any]:
    blur = round(12 * min(size) / 84) | 1
    return {
        "rain": peer.RandomRain(p=1),
        "snow": peer.RandomSnow(p=1),
        "motion_blur": peer.MotionBlur(blur_limit=(blur, blur), p=1),
        "gaussian_noise": peer.GaussNoise(p=1),
        "low_light": peer.Compose([peer.RandomGamma(p=1), peer.GaussNoise(p=1)]),
        "jpeg": peer.ImageCompression("jpeg", (34, 34), p=1),
    }


def _at_size(ms: Timer, peer: Any, size: Size, count: int) -> Iterator[Timing]:
    clip = GeneratedClips("test").open(0, size)
    frames = np.stack([clip(t) for t in range(count)])
    where = "{}×{}".format(*size) + (f" in batches of {count}" if count > 1 else "")
    times = []
    for name, transform in _transforms(peer, size).items():
        ours = ms(functools.partial(corrupt, frames, name, seed=0)) / count
        theirs = ms(functools.partial(_each, transform, frames)) / count
        times.append((ours, theirs))
        yield Timing(f"{name}, {where}", ours, PEER, theirs)
    ours, theirs = map(statistics.geometric_mean, zip(*times, strict=True))
    yield Timing(f"geometric mean, {where}", ours, PEER, theirs)


def _each(transform: Any, frames: np.ndarray) -> list[np.ndarray]:
    """Given a batch, it would draw one layout and one noise for all its frames."""
    return [transform(image=frame)["image"] for frame in frames]
