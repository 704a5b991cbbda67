"""Images of more than 8 bits, and masks of any depth."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import allweather as aw
from allweather.media.images import read_image
from allweather.media.masks import read_masks
from allweather.media.recordings import survey

RAMP = np.tile(np.arange(0, 256, 17), (8, 1))  # 0, 17, ..., 255
MASK = np.zeros((8, 16), bool)
MASK[2:6, 4:8] = True


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, values):
    Path(name).parent.mkdir(exist_ok=True)
    Image.fromarray(values).save(name)
    return Path(name)


def save_colour(name, values):
    """Writes (H, W, 3) values as a 16-bit PNG, which Pillow cannot."""
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    parts = [(len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks]
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    return Path(name)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        *(("a.tif", "f4", white) for white in (1, 255, 4095, 65535)),
        *(("a.tif", "i4", white) for white in (255, 4095, 65535)),
        *(("a.png", "u2", white) for white in (255, 1023, 4095, 16383, 65535)),
    ],
)
def test_a_ramp_stays_a_ramp(name, dtype, white):
    values = RAMP * white / 255
    path = save(name, (values if dtype == "f4" else values.round()).astype(dtype))
    assert np.array_equal(read_image(path), np.dstack([RAMP] * 3))


@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_colour(white):
    picture = np.dstack([RAMP, RAMP[:, ::-1], RAMP * 0])
    assert np.array_equal(read_image(save_colour("a.png", picture * white // 255)), picture)


def test_12_bit_colour_in_a_16_bit_ppm():
    picture = np.dstack([RAMP, RAMP[:, ::-1], RAMP * 0])
    Path("a.ppm").write_bytes(b"P6 16 8 65535 " + (picture * 4095 // 255).astype(">u2").tobytes())
    assert np.array_equal(read_image(Path("a.ppm")), picture)


def test_a_deep_tiff_that_would_be_inverted_is_refused():
    Image.fromarray((RAMP * 257).astype("u2")).save("a.tif", tiffinfo={262: 0})
    with pytest.raises(aw.InputError, match="with 0 as white"):
        read_image(Path("a.tif"))


def test_a_range_in_the_header_is_believed():
    Path("a.pgm").write_bytes(b"P5 8 8 4095 " + np.full(64, 160, ">u2").tobytes())
    assert (read_image(Path("a.pgm")) == 10).all()


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("u2", 0, 3000), ("f4", -1, 1), ("f4", 0, 8), ("i4", 0, 70000)]
)
def test_a_range_in_doubt_is_refused(dtype, low, high):
    path = save("a.tif", np.linspace(low, high, 64).reshape(8, 8).astype(dtype))
    with pytest.raises(aw.InputError, match=f"from {low} to .*--white"):
        aw.corrupt_files(path, "b.png", "clean")


def test_white_can_be_given():
    save("in/a.png", np.full((8, 8), 1638, "u2"))
    aw.corrupt_files("in", "out", "clean", white=4095)
    assert (read_image(Path("out/a.png")) == 102).all()
    assert "another white" in aw.corrupt_files("in", "out", "clean", white=2047).failed.popitem()[1]


@pytest.mark.parametrize(("dtype", "white"), [("u2", 4095), ("u2", 65535), ("f4", 255)])
def test_a_fade_has_one_white(dtype, white):
    levels = [0, 1, 17, 255]
    for index, level in enumerate(levels):
        save(f"in/{index}.tif", np.full((8, 8), round(level * white / 255), dtype))
    assert [frame[0, 0, 0] for frame in survey(Path("in"), "in").read(range(4))] == levels
    aw.corrupt_files("in", "out", "clean", fps=10)
    assert [read_image(Path(f"out/{index}.tif"))[0, 0, 0] for index in range(4)] == levels


def rgba(colour, alpha):
    return np.dstack([*[np.broadcast_to(colour, MASK.shape)] * 3, alpha]).astype("u1")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", MASK.astype("u2")),
        ("a.png", 256 * MASK.astype("u2")),
        ("a.tif", 7 * MASK.astype("i4")),
        ("a.tif", np.where(MASK, 0.9, 0.1).astype("f4")),
        ("a.png", rgba(255, 255 * MASK)),
        ("a.png", rgba(0, 255 * MASK)),
        ("a.png", rgba(RAMP * (RAMP > 80), 128 * MASK)),
        ("a.png", rgba(255, 255 * MASK)[..., 2:]),
        ("a.png", rgba(MASK, np.full(MASK.shape, 255))),
        ("a.png", rgba(200 * MASK, 255 * (RAMP < 250))),  # labels, with a border that is unknown
    ],
)
def test_masks(name, values):
    assert np.array_equal(list(read_masks(save(name, values))), [MASK])


def test_labels_in_deep_colour():
    assert np.array_equal(list(read_masks(save_colour("a.png", np.dstack([MASK] * 3)))), [MASK])


def write_video(name, frames, layout, stored):
    av = pytest.importorskip("av")
    with av.open(name, "w") as file:
        stream = file.add_stream("ffv1", 10, pix_fmt=stored, width=16, height=8)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, layout)))
        file.mux(stream.encode())
    return Path(name)


def test_a_mask_in_a_videos_alpha_channel():
    path = write_video("a.mkv", [rgba(255, 255 * MASK), rgba(255, 0 * MASK)], "rgba", "bgra")
    assert np.array_equal(list(read_masks(path)), [MASK, 0 * MASK])


def test_12_bits_in_a_16_bit_video_are_refused():
    path = write_video("a.mkv", [(RAMP * 16).astype("u2")], "gray16le", "gray16le")
    with pytest.raises(aw.InputError, match="at most 12 of its 16 bits"):
        aw.corrupt_files(path, "b.mkv", "clean")
