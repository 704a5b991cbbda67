"""Writing pictures and clips. The file's suffix picks the format."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from allweather.core.files import replacing
from allweather.media.encoding import write_video
from allweather.media.footage import at_rate

PICTURES = (".png", ".jpg", ".jpeg")
ANIMATIONS = (".webp", ".gif")
VIDEOS = (".mp4", ".mkv")


def write_picture(path: Path, picture: np.ndarray) -> None:
    """Replaces `path` with an (H, W, 3) uint8 picture."""
    with replacing(path) as scratch:
        Image.fromarray(picture).save(scratch)


def write_clip(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Replaces `path` with a clip of (H, W, 3) uint8 frames."""
    suffix = path.suffix.lower()
    with replacing(path) as scratch:
        if suffix in ANIMATIONS:
            first, *rest = map(Image.fromarray, frames)
            duration = max(round(1000 / fps), 20)  # browsers slow anything quicker right down
            first.save(scratch, save_all=True, append_images=rest, duration=duration, loop=0)
        else:
            if suffix == ".mp4":  # browsers need 4:2:0, which needs even sides
                frames = (_pad_to_even(frame) for frame in frames)
            write_video(scratch, at_rate(frames, fps), compact=True)


def _pad_to_even(frame: np.ndarray) -> np.ndarray:
    return np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], mode="edge")
