"""Laying frames out as captioned pictures, and saving them in the format that a suffix names."""

import functools
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from allweather.core.files import replacing
from allweather.media.encoding import write_video
from allweather.media.footage import at_rate

PICTURES = (".png", ".jpg", ".jpeg")
ANIMATIONS = (".webp", ".gif")
VIDEOS = (".mp4", ".mkv")
_PAPER, _INK, _ALERT = (22, 27, 34), (230, 237, 243), (255, 159, 28)
_GAP, _CAPTION_HEIGHT = 6, 24
_font = functools.cache(ImageFont.load_default)


def panel(frame: np.ndarray, caption: str, width: int = 168) -> np.ndarray:
    """Returns an (H, W, 3) uint8 frame or an (H, W) mask in [0, 1], enlarged, under a caption."""
    if frame.ndim == 2:
        frame = np.repeat((255 * frame[..., None].astype(float)).round().astype(np.uint8), 3, -1)
    height = max(round(frame.shape[0] * width / frame.shape[1]), 1)
    method = Image.Resampling.NEAREST if width >= frame.shape[1] else Image.Resampling.BOX
    picture = np.asarray(Image.fromarray(frame).resize((width, height), method))
    return np.concatenate([banner(caption, width), picture])


def framed(picture: np.ndarray, thickness: int = 4) -> np.ndarray:
    """Returns a panel with an orange line around its frame."""
    marked = picture.copy()
    marked[_CAPTION_HEIGHT:] = _ALERT
    inside = np.s_[_CAPTION_HEIGHT + thickness : -thickness, thickness:-thickness]
    marked[inside] = picture[inside]
    return marked


def shrink(image: np.ndarray, width: int) -> np.ndarray:
    """Scales an (H, W, 3) or (H, W) uint8 image down to a width, if it is wider."""
    if image.shape[1] <= width:
        return image
    height = max(round(image.shape[0] * width / image.shape[1]), 1)
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BOX))


@functools.lru_cache(maxsize=256)
def banner(text: str, width: int) -> np.ndarray:
    """Returns one line of text as a picture. A long line gets smaller letters."""
    size = min(max(int(14 * (width - 2) / (_font(14).getlength(text) + 1)), 8), 14)
    image = Image.new("RGB", (width, _CAPTION_HEIGHT), _PAPER)
    ImageDraw.Draw(image).text((1, 18 - size), text, _INK, _font(size))
    return np.asarray(image)


def grid(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Joins rows of pictures into one, whose sides are even, as video codecs need."""
    tops = np.cumsum([0, *(max(p.shape[0] for p in row) + _GAP for row in rows)])
    width = _GAP + max(sum(p.shape[1] + _GAP for p in row) for row in rows)
    line = np.full((1, width + width % 2, 3), _PAPER, np.uint8)
    sheet = line.repeat(tops[-1] + tops[-1] % 2, 0)  # filling an axis of three is slow
    for top, row in zip(tops, rows, strict=False):
        left = _GAP
        for picture in row:
            sheet[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
            left += picture.shape[1] + _GAP
    return sheet


def write_picture(path: Path, picture: np.ndarray) -> None:
    """Replaces `path` with an (H, W, 3) uint8 picture."""
    _write_image(path, Image.fromarray(picture))


def write_clip(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Replaces `path` with a clip of (H, W, 3) uint8 frames."""
    suffix = path.suffix.lower()
    if suffix in ANIMATIONS:
        first, *rest = map(Image.fromarray, frames)
        duration = max(round(1000 / fps), 20)  # browsers slow anything quicker right down
        _write_image(path, first, save_all=True, append_images=rest, duration=duration, loop=0)
        return
    if suffix == ".mp4":  # browsers need 4:2:0, which needs even sides
        frames = (_pad_to_even(frame) for frame in frames)
    with replacing(path) as scratch:
        write_video(scratch, at_rate(frames, fps), compact=True)


def _write_image(path: Path, image: Image.Image, **options: Any) -> None:
    """Goes through memory, because Pillow misses a last write that a full disk cuts short."""
    buffer = io.BytesIO()
    image.save(buffer, Image.registered_extensions()[path.suffix.lower()], **options)
    with replacing(path) as scratch:
        scratch.write_bytes(buffer.getvalue())


def _pad_to_even(frame: np.ndarray) -> np.ndarray:
    return np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], mode="edge")
