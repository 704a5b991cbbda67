from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from allweather import InputError
from allweather.media.images import is_animation, read_animation, read_image, read_still

REDUCED = "its values were reduced to 8 bits, with "
NOISE = np.random.default_rng(0).integers(1, 256, (32, 48, 3), np.uint8)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [(2, NOISE[:, ::-1]), (5, NOISE.swapaxes(0, 1)), (6, np.rot90(NOISE, -1))],
)
def test_exif_orientation(name, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(name, exif=exif, lossless=True)
    assert np.array_equal(read_image(Path(name)), upright)


@pytest.mark.parametrize(
    ("name", "mode", "value", "colour", "warning"),
    [
        ("a.png", "L", 90, (90, 90, 90), ""),
        ("a.png", "1", 1, (255, 255, 255), ""),
        ("a.gif", "P", (200, 90, 40), (200, 90, 40), ""),
        ("a.tif", "CMYK", (0, 255, 255, 0), (255, 0, 0), ""),
        ("a.png", "RGBA", (200, 90, 40, 128), (200, 90, 40), "the alpha channel was dropped"),
        ("a.png", "I;16", 100 * 257, (100, 100, 100), REDUCED + "65535 as white"),
        ("a.pgm", "I", 100 * 257, (100, 100, 100), REDUCED + "65535 as white"),
        ("a.tif", "F", 0.2, (51, 51, 51), REDUCED + "1 as white"),
    ],
)
def test_modes(name, mode, value, colour, warning):
    Image.new(mode, (12, 8), value).save(name)
    pixels, _, warnings = read_still(Path(name))
    assert (pixels.shape, pixels.dtype, "".join(warnings)) == ((8, 12, 3), np.uint8, warning)
    assert (pixels == colour).all()


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_truncated_image_keeps_its_top(name):
    Image.fromarray(np.tile(NOISE, (4, 1, 1)) ^ np.arange(128, dtype="u1")[:, None, None]).save(
        name
    )
    path = Path(name)
    whole = read_image(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    pixels, _, warnings = read_still(path)
    assert np.array_equal(pixels[:32], whole[:32])
    assert not pixels[-8:].any()
    assert "cut short" in warnings[0]


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_animations(name):
    first, *rest = (Image.new("RGB", (12, 8), (level, 0, 0)) for level in (50, 150, 250))
    first.save(name, save_all=True, append_images=rest, duration=[20, 300, 50], lossless=True)
    assert is_animation(Path(name))
    footage = read_animation(Path(name))
    found = [(frame.pixels[0, 0, 0], frame.time) for frame in footage.frames]
    assert found == [(50, 0), (150, Fraction(2, 100)), (250, Fraction(32, 100))]
    assert footage.warnings == []


def test_a_truncated_animation_keeps_its_start():
    first, *rest = (Image.fromarray(np.roll(NOISE, shift, 0)) for shift in range(4))
    first.save(path := Path("a.gif"), save_all=True, append_images=rest)
    path.write_bytes(path.read_bytes()[:-500])
    footage = read_animation(path)
    assert len(list(footage.frames)) == 3
    assert footage.warnings == ["its damaged end was dropped"]


@pytest.mark.parametrize("size", ["8193 8", "10000 10000", "50000 50000"])
def test_a_size_over_the_limit_is_refused_from_the_header(size):
    Path("a.ppm").write_text(f"P6 {size} 255 ")
    with pytest.raises(InputError, match=r"a\.ppm holds a frame.*limit of 8192"):
        read_image(Path("a.ppm"))


@pytest.mark.parametrize("content", [b"", b"not an image", b"P6 16 16 255 ", b"%!PS-Adobe-3.0"])
def test_junk_is_named(content):
    Path("a.png").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.png cannot be read as an image"):
        read_image(Path("a.png"))
