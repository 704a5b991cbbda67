"""Reading and writing images through Pillow. Animations and sequences are read as footage."""

import contextlib
import io
import itertools
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from warnings import catch_warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from allweather.core.errors import InputError
from allweather.media import depth
from allweather.media.footage import Footage, Frame, at_rate, check_sides, too_large

T = TypeVar("T")

TIFF = (".tif", ".tiff")
IMAGE_OUTPUTS = (".png", ".jpg", ".jpeg", ".webp", ".bmp", *TIFF, ".ppm")
# Not all that Pillow knows: results depend on which files count as frames, and some of its
# decoders run other programs. The last three need a plugin, and are refused by name without it.
IMAGE_SUFFIXES = (
    *IMAGE_OUTPUTS,
    *(".gif", ".apng", ".avif", ".jfif", ".jpe", ".jp2", ".pgm", ".pbm", ".pnm", ".pfm", ".tga"),
    *(".qoi", ".heic", ".heif", ".jxl"),
)

_FORMATS = {s: name for s, name in Image.registered_extensions().items() if s in IMAGE_SUFFIXES}
_ANIMATED = (".gif", ".webp", ".png", ".apng", ".avif", *TIFF)
# Options that keep noise as it is.
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 98, "subsampling": 0},
    "WEBP": {"lossless": True},
}
_DAMAGE = (OSError, SyntaxError, ValueError, TypeError, EOFError, IndexError, struct.error)
_MILLISECOND = Fraction(1, 1000)


class Still(NamedTuple):
    """An upright (H, W, 3) uint8 RGB picture, its ICC profile, and what reading it dropped."""

    pixels: np.ndarray
    profile: bytes | None
    warnings: list[str]


def read_image(path: Path, white: float | None = None) -> np.ndarray:
    """Returns an image, or an animation's first frame, upright, as (H, W, 3) uint8 RGB.

    `white` is for an image of more than 8 bits. The default is that of `find_white`.
    """
    return read_still(path, white).pixels


def read_still(path: Path, white: float | None = None) -> Still:
    """Reads as `read_image` does. Of a truncated image, the part that is there is kept."""
    with _open(path) as image:
        white = (white or find_white([path])) if depth.is_deep(image) else None
        warnings = _losses(image, white)
        try:
            image.load()
        except OSError:
            image.tile = []  # stops Pillow from trying again
            if white or image.format == "WEBP" or not image.getbbox(alpha_only=False):
                raise
            warnings.append("it is damaged or cut short, and the missing part is blank")
        profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
        return Still(_pixels(image, white), profile, warnings)


def write_image(path: Path, pixels: np.ndarray, profile: bytes | None = None) -> None:
    """Writes (H, W, 3) uint8 pixels in place, in the format that the suffix names."""
    name = _FORMATS[path.suffix.lower()]
    encoded = io.BytesIO()  # given a file, Pillow misses a write that a full disk cuts short
    Image.fromarray(pixels).save(encoded, name, icc_profile=profile, **_SAVE_OPTIONS.get(name, {}))
    path.write_bytes(encoded.getbuffer())


def write_pages(path: Path, footage: Footage) -> None:
    """Writes footage in place as a TIFF, with a page for each frame."""
    with path.open("w+b") as file, TiffImagePlugin.AppendingTiffWriter(file) as pages:
        for frame in footage.frames:
            Image.fromarray(frame.pixels).save(pages, "TIFF")
            pages.newFrame()


def is_image(path: Path) -> bool:
    """Says whether a file's suffix is that of an image, animated or not."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_animation(path: Path) -> bool:
    """Says whether a file is an image of several frames or pages. One that does not open is not."""
    if path.suffix.lower() not in _ANIMATED:
        return False
    with contextlib.suppress(InputError), _open(path) as image:
        if image.format == "TIFF":
            with contextlib.suppress(*_DAMAGE):
                return len(list(itertools.islice(_pages(image), 2))) > 1
        return _has_pages(image)
    return False


def is_deep(path: Path) -> bool:
    """Says whether an image holds more than 8 bits."""
    with _open(path) as image:
        return depth.is_deep(image)


def read_pages(path: Path, read: Callable[[Any], T]) -> Iterator[T]:
    """Yields what `read` makes of each frame or page, which it gets as a Pillow image."""
    with _open(path) as image:
        for _ in _pages(image):
            check_sides(path, *image.size)
            yield read(image)


def find_levels(paths: Iterable[Path]) -> list[depth.Levels]:
    """Measures the frames of more than 8 bits. Damage is left for whoever reads them to report."""
    levels: list[depth.Levels] = []
    for path in paths:
        with contextlib.suppress(InputError):
            for one in read_pages(path, depth.measure) if is_deep(path) else ():
                levels.append(one)
    return levels


def find_white(paths: list[Path]) -> int | None:
    """Returns the value of white in the images of one recording, or None if all are of 8 bits."""
    levels = find_levels(paths)
    source = paths[0] if len(paths) == 1 else paths[0].parent
    return depth.choose_white(source, levels) if levels else None


def read_animation(path: Path, white: float | None = None) -> Footage:
    """Returns an image's frames or pages as footage."""

    def frames() -> Iterator[Frame]:
        time = Fraction(0)
        with _open(path) as image:
            try:
                for index in _pages(image):
                    check_sides(path, *image.size)
                    pixels = _pixels(image, white if depth.is_deep(image) else None)
                    if pixels.shape != first.pixels.shape:
                        raise _unreadable(path, "its frames differ in size")
                    footage.progress = index / count
                    yield Frame(pixels, time, _duration(image))
                    time += _duration(image)
            except _DAMAGE as error:
                if not time or isinstance(error, InputError):
                    raise
                footage.warn("its damaged end was dropped")

    count = math.inf
    white = white or find_white([path])
    first = read_still(path, white)
    with _open(path) as image:
        image.load()  # a WebP's duration is unknown before
        footage = Footage(frames(), 1 / _duration(image), _MILLISECOND, warnings=first.warnings)
        with contextlib.suppress(*_DAMAGE):  # only progress needs the count
            count = image.n_frames
    return footage


def read_sequence(paths: list[Path], fps: float, white: float | None = None) -> Footage:
    """Returns images of one size as footage, with every frame of those that have several."""

    def stills(path: Path) -> Iterator[Still]:
        if not is_animation(path):
            yield read_still(path, white)
            return
        animation = read_animation(path, white)
        yield from (Still(frame.pixels, None, []) for frame in animation.frames)
        for text in animation.warnings:
            footage.warn(text)

    def pictures() -> Iterator[np.ndarray]:
        first = None
        for index, path in enumerate(paths):
            for still in stills(path):
                size = f"{still.pixels.shape[1]} × {still.pixels.shape[0]}"
                if size != (first := first or size):
                    raise InputError(
                        f"{path.parent} holds frames of {first} and of {size} pixels, so they "
                        f"cannot be one video. Remove {path.name}, or give each size its own "
                        "folder."
                    )
                for text in still.warnings:
                    footage.warn(text)
                footage.progress = index / len(paths)
                yield still.pixels

    white = white or find_white(paths)
    footage = at_rate(pictures(), fps)
    return footage


def _has_pages(image: Any) -> bool:
    return getattr(image, "is_animated", False) and image.format != "MPO"  # MPO: a phone's JPEG


def _pages(image: Any) -> Iterator[int]:
    """Moves to each frame in turn, and yields its index. A TIFF's thumbnails are no frames."""
    if not _has_pages(image):
        yield 0
        return
    for index in itertools.count(int(image.info.get("default_image", False))):
        try:
            image.seek(index)
        except EOFError:
            return
        kind = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) if image.format == "TIFF" else 0
        if not (index and kind & 1):
            yield index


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
            if depth.is_misread(image):
                reason = "it has over 8 bits, in separate planes or with 0 as white"
                raise _unreadable(path, reason, "Convert it to an ordinary PNG")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large(path) from None
    except Image.UnidentifiedImageError:
        raise _unreadable(path, "its format is unknown", "Convert it to an ordinary PNG") from None
    except _DAMAGE as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, reason: object, fix: str = "Check that it is whole") -> InputError:
    return InputError(f"{path} cannot be read as an image ({reason}). {fix}.")


def _losses(image: Any, white: float | None) -> list[str]:
    """Lists what 8-bit RGB cannot hold of an image."""
    warnings = []
    if white:
        warnings.append(f"its values were reduced to 8 bits, with {white:g} as white")
    if image.has_transparency_data:
        warnings.append("the alpha channel was dropped")
    return warnings


def _pixels(image: Any, white: float | None) -> np.ndarray:
    if white:  # Pillow would clip the values at 255 instead of scaling them
        return depth.to_8_bits(depth.stored_values(image), white)
    image = ImageOps.exif_transpose(image)
    image.info.pop("transparency", None)
    return np.array(image.convert("RGB"))
