"""Reading and writing images through Pillow. Animations and sequences are read as footage."""

import contextlib
import itertools
import math
import re
import struct
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple
from warnings import catch_warnings

import numpy as np
from PIL import Image, ImageOps

from allweather.core.errors import InputError
from allweather.media.footage import Footage, Frame, at_rate, check_sides, too_large

# Not all that Pillow knows: results depend on which files count as frames, and some of its
# decoders run other programs.
IMAGE_OUTPUTS = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".ppm")
IMAGE_SUFFIXES = (*IMAGE_OUTPUTS, ".gif", ".pgm")

_FORMATS = {s: name for s, name in Image.registered_extensions().items() if s in IMAGE_SUFFIXES}
_ANIMATED = ("GIF", "WEBP", "PNG")
# Options that keep noise as it is.
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 98, "subsampling": 0},
    "WEBP": {"lossless": True},
}
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error)
_MILLISECOND = Fraction(1, 1000)


class Still(NamedTuple):
    """An upright (H, W, 3) uint8 RGB picture, its ICC profile, and what reading it dropped."""

    pixels: np.ndarray
    profile: bytes | None
    warnings: list[str]


def natural_key(path: Path) -> tuple[list[str | int], str]:
    """Sorts names as people do, by the values of the numbers in them.

    >>> [path.name for path in sorted(map(Path, ["f10.png", "F2.png"]), key=natural_key)]
    ['F2.png', 'f10.png']
    """
    parts = re.split(r"(\d+)", path.as_posix().casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.as_posix()


def read_image(path: Path) -> np.ndarray:
    """Returns an image, or an animation's first frame, upright, as (H, W, 3) uint8 RGB."""
    return read_still(path).pixels


def read_still(path: Path) -> Still:
    """Reads as `read_image` does. Of a truncated image, the part that is there is kept."""
    with _open(path) as image:
        warnings = _losses(image)
        if getattr(image, "is_animated", False) and image.format != "MPO":  # MPO: a phone's JPEG
            warnings.append("all frames but the first were dropped")
        try:
            image.load()
        except OSError:
            image.tile = []  # stops Pillow from trying again
            if image.format == "WEBP" or not image.getbbox(alpha_only=False):
                raise
            warnings.append("it is damaged or cut short, and the missing part is blank")
        profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
        return Still(_pixels(image), profile, warnings)


def write_image(path: Path, pixels: np.ndarray, profile: bytes | None = None) -> None:
    """Writes (H, W, 3) uint8 pixels in place, in the format that the suffix names."""
    options = _SAVE_OPTIONS.get(_FORMATS[path.suffix.lower()], {})
    Image.fromarray(pixels).save(path, icc_profile=profile, **options)


def is_image(path: Path) -> bool:
    """Says whether a file's suffix is that of an image, animated or not."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_animation(path: Path) -> bool:
    """Says whether an image is a GIF, WebP or PNG of several frames."""
    with _open(path) as image:
        return image.format in _ANIMATED and image.is_animated


def read_animation(path: Path) -> Footage:
    """Returns an animated image as footage."""

    def frames() -> Iterator[Frame]:
        time = Fraction(0)
        with _open(path) as image:
            for index in itertools.count(int(image.info.get("default_image", False))):
                try:
                    image.seek(index)
                    check_sides(path, *image.size)
                    pixels = _pixels(image)
                except _DAMAGE as error:
                    if not time or isinstance(error, InputError):
                        raise
                    if not isinstance(error, EOFError):
                        footage.warn("its damaged end was dropped")
                    return
                if pixels.shape != first.shape:
                    raise _unreadable(path, "its frames differ in size")
                footage.progress = index / count
                yield Frame(pixels, time, _duration(image))
                time += _duration(image)

    count = math.inf
    with _open(path) as image:
        warnings = _losses(image)
        first = _pixels(image)
        footage = Footage(frames(), 1 / _duration(image), _MILLISECOND, warnings=warnings)
        with contextlib.suppress(*_DAMAGE):  # only progress needs the count
            count = image.n_frames
    return footage


def read_sequence(paths: list[Path], fps: float) -> Footage:
    """Returns images of one size as footage."""

    def pictures() -> Iterator[np.ndarray]:
        first = None
        for index, path in enumerate(paths):
            still = read_still(path)
            size = f"{still.pixels.shape[1]} × {still.pixels.shape[0]}"
            if size != (first := first or size):
                raise InputError(
                    f"{path.parent} holds frames of {first} and of {size} pixels, so they cannot "
                    f"be one video. Remove {path.name}, or give each size its own folder."
                )
            for text in still.warnings:
                footage.warn(text)
            footage.progress = index / len(paths)
            yield still.pixels

    footage = at_rate(pictures(), fps)
    return footage


def _duration(image: Any) -> Fraction:
    """Returns the seconds of the loaded frame. Browsers show one that has none for 0.1 s."""
    return (round(image.info.get("duration") or 0) or 100) * _MILLISECOND


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    """Reads the header alone, refuses too large an image, and turns Pillow's errors into ours."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Check the name.")
    try:
        with catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=list(_FORMATS.values()))
        with image:
            check_sides(path, *image.size)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large(path) from None
    except Image.UnidentifiedImageError:
        raise _unreadable(path, "its format is unknown") from None
    except _DAMAGE as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, reason: object) -> InputError:
    return InputError(f"{path} cannot be read as an image ({reason}). Check that it is whole.")


def _losses(image: Any) -> list[str]:
    """Lists what 8-bit RGB cannot hold of an image that is not yet loaded."""
    warnings = []
    is_deep = image.mode[0] in "IF" or any(";16" in str(args) for *_, args in image.tile)
    if is_deep and image.format != "BMP":
        warnings.append("its values were reduced to 8 bits")
    if image.has_transparency_data:
        warnings.append("the alpha channel was dropped")
    return warnings


def _pixels(image: Any) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow would clip these at 255 instead of scaling them
        white = 1 if image.mode == "F" else 65535
        grey = np.nan_to_num(np.asarray(image, np.float32)) * (255 / white)
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    image.info.pop("transparency", None)
    return np.array(image.convert("RGB"))
