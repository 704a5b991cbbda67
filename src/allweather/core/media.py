"""Writing pictures and clips. The file's ending picks the format."""

import importlib.util
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from allweather.core.errors import AllweatherError
from allweather.core.files import replacing

PICTURES = (".png", ".jpg", ".jpeg")
ANIMATIONS = (".webp", ".gif")
# Codec, pixel format and options. FFV1 in RGB is lossless.
VIDEOS = {
    ".mp4": ("libx264", "yuv420p", {"crf": "24", "preset": "veryfast"}),
    ".mkv": ("ffv1", "bgr0", {}),
}


def check_video_support(fix: str) -> None:
    """Raises, naming `fix`, if PyAV is not installed."""
    if importlib.util.find_spec("av") is None:
        raise AllweatherError(f"Writing video needs PyAV. Run `pip install av`, or {fix}.")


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
            _write_video(scratch, frames, fps, *VIDEOS[suffix])


def _write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    codec: str,
    pixels: str,
    options: dict[str, str],
) -> None:
    import av

    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options)
        for index, frame in enumerate(frames):
            if pixels == "yuv420p":
                odd = [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)]
                frame = np.pad(frame, odd, mode="edge")
            if index == 0:
                stream.height, stream.width, stream.pix_fmt = *frame.shape[:2], pixels
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
