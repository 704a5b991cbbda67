"""Images of more than 8 bits: their stored values, and which of those is white.

A file seldom says how much of its range it uses. Cameras put 12 bits into 16, and NumPy saves 0 to
255 as floats. So white follows from the brightest value of a whole recording, or is asked for.
"""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from allweather.core.errors import InputError

WHITE_16 = 65535
_DEEP_COLOR = re.compile(r"(RGB[AX]?;16)([BLN])")
_SENSOR_WHITES = (255, 1023, 4095, 16383, 32767)
_OVERSHOOT = 0.25  # of white: how far a filter's ringing may take floats out of range
_DIMMEST = 1 / 16  # of white: a recording that is never brighter would come out blank


class Levels(NamedTuple):
    """The lowest and the highest value of a picture, and the whites that are usual in its type."""

    low: float
    high: float
    whites: tuple[int, ...]


class _Tile(NamedTuple):
    """Pillow's instruction for decoding a part of an image."""

    codec_name: str
    extents: Any
    offset: int
    args: Any


def is_deep(image: Any) -> bool:
    """Says whether an image that is not yet loaded holds more than 8 bits."""
    if image.mode[0] in "IF":
        return True
    if image.format == "PPM":  # any lower maximum is the range in use, and Pillow scales by it
        return image.tile[0][0] == "ppm" and image.tile[0][3] == ("RGB", WHITE_16)
    return any(_DEEP_COLOR.search(str(tile[3])) for tile in image.tile)


def is_misread(image: Any) -> bool:
    """Says whether an image is a kind of deep TIFF that Pillow garbles or inverts in silence."""
    tags = image.tag_v2 if image.format == "TIFF" else {}
    if max(tags.get(ExifTags.Base.BitsPerSample, [1])) <= 8:
        return False
    in_planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    return in_planes or tags.get(ExifTags.Base.PhotometricInterpretation) == 0


def stored_values(image: Any) -> np.ndarray:
    """Returns a deep image upright and without alpha, as (H, W, 1) or (H, W, 3) numbers."""
    upright = np.asarray(ImageOps.exif_transpose(image))
    if upright.ndim == 2:
        return np.nan_to_num(upright, nan=0, posinf=np.inf, neginf=-np.inf)[..., None]
    with Image.open(image.filename, formats=[image.format]) as twin:
        if image.format == "PPM":
            values = np.fromfile(image.filename, ">u2", upright.size, offset=twin.tile[0][2])
            return values.reshape(upright.shape)
        # Of colours Pillow keeps the high bytes. Told the other byte order, it keeps the low ones.
        twin.seek(image.tell())
        tiles: Any = [_Tile(*tile[:3], _swap_bytes(tile[3])) for tile in twin.tile]
        twin.tile = tiles
        low_bytes = np.asarray(ImageOps.exif_transpose(twin))
    return (upright.astype(np.uint16) << 8 | low_bytes)[..., :3]


def _swap_bytes(args: Any) -> Any:
    if not isinstance(args, str):
        return _swap_bytes(args[0]), *args[1:]
    is_big = args.endswith("B") or (args.endswith("N") and sys.byteorder == "big")
    return _DEEP_COLOR.sub(r"\1L" if is_big else r"\1B", args)


def measure(image: Any) -> Levels:
    """Returns the levels of a deep image that is not yet loaded."""
    if image.format == "PPM" and image.mode == "I" and image.tile[0][0] != "raw":
        return Levels(0, WHITE_16, (WHITE_16,))  # Pillow scales it by its header
    if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.BitsPerSample) == (12,):
        return Levels(0, 4095, (4095,))
    values = stored_values(image)
    finite = values[np.isfinite(values)]
    whites: tuple[int, ...] = (WHITE_16,)
    if image.mode == "F":
        whites = (1, 255, WHITE_16)
    elif image.mode == "I" and image.format == "TIFF":
        whites = (255, WHITE_16)
    return Levels(float(finite.min(initial=0)), float(finite.max(initial=0)), whites)


def choose_white(source: Path, pictures: Sequence[Levels]) -> int:
    """Returns the value of white in the pictures of one recording, unless it is in doubt.

    >>> choose_white(Path("a.png"), [Levels(0, 90, (65535,)), Levels(0, 4095, (65535,))])
    4095
    """
    low, high = min(one.low for one in pictures), max(one.high for one in pictures)
    smallest, *larger = pictures[0].whites
    # A sensor saturates somewhere, and then tells its depth.
    candidates = [int(high)] if high in _SENSOR_WHITES else [smallest, *larger]
    slack = _OVERSHOOT if smallest == 1 else 0
    for white in candidates:
        is_plain = not high or (white == smallest and bool(larger))
        in_range = -slack * white <= low and high <= (1 + slack) * white
        if in_range and (is_plain or high >= _DIMMEST * white):
            return white
    raise InputError(
        f"The values of {source} run from {low:g} to {high:g}, which does not tell what is white. "
        "Give it as --white to corrupt or restore, such as 4095 for 12 bits. For other commands, "
        f"first run `allweather corrupt {shlex.quote(str(source))} OUT --suite clean --white N`."
    )


def to_8_bits(values: np.ndarray, white: float) -> np.ndarray:
    """Converts `stored_values` into (H, W, 3) uint8 RGB."""
    if values.shape[-1] == 3 and white == WHITE_16:
        return (values >> 8).astype(np.uint8)  # as Pillow shows it
    scaled = (values.astype(np.float32).clip(0, white) * (255 / white)).round().astype(np.uint8)
    return np.array(np.broadcast_to(scaled, (*values.shape[:2], 3)), order="C")
