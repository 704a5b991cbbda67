"""Reading and writing video. Inputs are made, and outputs checked, with PyAV alone."""

import functools
import io
import struct
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from allweather import InputError
from allweather.media.encoding import VIDEO_OUTPUTS, write_video
from allweather.media.footage import at_rate
from allweather.media.panels import write_clip
from allweather.media.video import open_video, read_frames

av = pytest.importorskip("av")

each_suffix = pytest.mark.parametrize("suffix", VIDEO_OUTPUTS)
NOISE = np.random.default_rng(0).integers(60, 196, (12, 32, 48, 3), np.uint8)
ORANGE = np.full((3, 32, 48, 3), (200, 90, 40), np.uint8)
TICK = Fraction(1, 1000)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(name, frames=NOISE, codec="ffv1", pixels="bgr0", stamps=None, setup=None, **options):
    """Writes a clip at 25 frames a second, or at `stamps` in milliseconds."""
    tick = TICK if stamps else Fraction(1, 25)
    with av.open(name, "w") as file:
        stream = file.add_stream(codec, 25, options, pix_fmt=pixels)
        stream.height, stream.width = frames[0].shape[:2]
        stream.codec_context.time_base = tick
        more = setup(stream) if setup else None
        for stamp, array in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(array)
            frame.pts, frame.time_base = stamp, tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        file.mux(more or [])
    return Path(name)


def copy(source, name, **options):
    with open_video(source, precise=not name.endswith(".mkv")) as footage:
        write_video(Path(name), footage, **options)
    return footage.warnings


def decode(name):
    with av.open(str(name)) as file:
        return list(file.decode(video=0))


def rgb(name):
    """Decodes as the tags say, which PyAV before 17 does only when asked in this way."""
    options = {"format": "rgb24", "dst_colorspace": 0}
    frames = [one.to_ndarray(src_color_range=one.color_range, **options) for one in decode(name)]
    return np.stack(frames).astype(int)


def times(name):
    return [frame.pts * frame.time_base for frame in decode(name)]


@each_suffix
def test_noise_survives_at_an_odd_size(suffix):
    frames = NOISE[:, :31, :45].copy()
    assert copy(make("in.mkv", frames), "out" + suffix) == []
    error = rgb("out" + suffix) - frames
    assert error.std() <= {".mkv": 0, ".avi": 3}.get(suffix, 2)  # the noise's own is 39
    assert abs(error.mean()) < 0.5


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_come_upright(degrees, mirrored):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    source = make("in.mov", NOISE[:2], "png", "rgb24", setup=widen)
    # The track's header holds the display matrix, which PyAV 15 cannot set.
    cos, sin = (round(2**16 * f(np.radians(degrees))) for f in (np.cos, np.sin))
    flip = -1 if mirrored else 1
    data = bytearray(source.read_bytes())
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, flip * cos, -sin, 0, flip * sin, cos)
    source.write_bytes(data)
    expected = np.rot90(NOISE[:2], degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
    copy(source, "out.mkv")
    assert np.array_equal(rgb("out.mkv"), expected)
    assert decode("out.mkv")[0].rotation == 0
    with av.open("out.mkv") as file:
        aspect = file.streams.video[0].sample_aspect_ratio
    assert aspect == (Fraction(3, 4) if degrees % 180 else Fraction(4, 3))
    assert next(read_frames(source, (10, 20))).shape == (10, 20, 3)


@each_suffix
def test_the_shape_of_a_pixel_is_kept(suffix):
    footage = at_rate(NOISE, 25)
    footage.aspect = Fraction(128, 117)
    write_video(Path("out" + suffix), footage)
    with av.open("out" + suffix) as file:
        assert file.streams.video[0].sample_aspect_ratio == Fraction(128, 117)
        assert "title" not in file.streams.video[0].metadata
        assert len(list(file.decode())) == 12


@each_suffix
def test_uneven_times_and_a_late_start_are_kept(suffix):
    stamps = [1500, 1533, 1540, 1700, 2900, 2933]
    warnings = copy(make("in.mp4", NOISE[:6], "libx264", "yuv420p", stamps), "out" + suffix)
    start = 1500 if suffix == ".avi" else 0
    assert times("out" + suffix) == pytest.approx([(s - start) * TICK for s in stamps], abs=6e-4)
    assert warnings == (["AVI starts at zero, so times are 1.5 s less"] if start else [])


def test_durations_reach_to_the_next_frame():
    with open_video(make("in.mkv", NOISE[:3], stamps=[0, 10, 500])) as footage:
        assert [frame.duration / TICK for frame in footage.frames][:2] == [10, 490]


@pytest.mark.parametrize("name", ["raw.h264", "reordered.avi"])
def test_missing_and_shuffled_stamps_become_even(name):
    frames = np.stack([np.full((32, 48, 3), 100 + 4 * i, np.uint8) for i in range(12)])
    copy(make(name, frames, "libx264", "yuv420p", bf="3", b_strategy="0", qp="1"), "out.mp4")
    assert set(np.diff(times("out.mp4"))) == {Fraction(1, 25)}
    assert np.abs(rgb("out.mp4") - frames).max() <= 1


def test_a_steady_clip_keeps_its_rate_as_avi():
    copy(make("in.mp4", NOISE, "libx264", "yuv420p"), "out.avi")
    with av.open("out.avi") as file:
        assert (file.streams.video[0].average_rate, file.streams.video[0].frames) == (25, 12)


@each_suffix
@pytest.mark.parametrize(
    ("matrix", "scale", "yuv"),
    [
        (1, 1, (110, 95, 178)),
        (1, 2, (110, 90, 185)),
        (6, 1, (117, 90, 180)),
        (5, 2, (117, 84, 187)),
        (9, 1, (116, 92, 179)),
        (2, 0, (117, 90, 180)),
    ],
    ids=["bt709", "bt709-full", "bt601", "bt601-full", "bt2020", "untagged"],
)
def test_colours_do_not_shift(suffix, matrix, scale, yuv):
    planes = [np.full(n, value, np.uint8) for n, value in zip((1536, 384, 384), yuv, strict=True)]
    with av.open("in.mp4", "w") as file:
        stream = file.add_stream("libx264", 25, {"qp": "0"}, width=48, height=32)
        stream.colorspace, stream.color_range = matrix, scale
        frame = av.VideoFrame.from_ndarray(np.concatenate(planes).reshape(48, 48), format="yuv420p")
        file.mux(stream.encode(frame) + stream.encode())
    copy(Path("in.mp4"), "out" + suffix)
    if suffix == ".mkv":
        assert np.array_equal(rgb("out.mkv"), rgb("in.mp4"))
    assert np.abs(rgb("out" + suffix).mean((0, 1, 2)) - (200, 90, 40)).max() <= 3
    assert np.abs(next(read_frames(Path("in.mp4"))) - np.array([200, 90, 40])).max() <= 3
    if suffix in (".mp4", ".mov", ".webm"):
        planes = decode("out" + suffix)[0].to_ndarray()
        assert planes.mean((1, 2)) == pytest.approx(yuv, abs=1)


def test_copies_do_not_darken():
    copy(make("in.mp4", NOISE, "libx264", "yuv420p"), "out.mp4")
    before, after = (
        np.mean([frame.to_ndarray(format="yuv444p")[0] for frame in decode(name)])
        for name in ("in.mp4", "out.mp4")
    )
    assert after == pytest.approx(before, abs=0.1)


@pytest.mark.parametrize(
    ("pixels", "colour", "warnings"),
    [
        ("yuv420p10le", (200, 90, 40), ["10-bit colour was reduced to 8 bits"]),
        ("rgb48le", (200, 90, 40), ["16-bit colour was reduced to 8 bits"]),
        ("bgra", (200, 90, 40), ["the alpha channel was dropped"]),
        ("gray", (117, 117, 117), []),
    ],
)
def test_other_pixel_formats(pixels, colour, warnings):
    assert copy(make("in.mkv", ORANGE, pixels=pixels), "out.mp4") == warnings
    assert np.abs(rgb("out.mp4") - colour).max() <= 2


def with_click(codec, start):
    """Returns a `setup` that adds a second of audio from `start`, with a burst 0.3 s into it."""

    def setup(video):
        stream = video.container.add_stream(codec, 48000, layout="mono")
        samples = np.zeros((1, 48000), np.int16)
        samples[0, 14400:19200] = 20000 * np.sin(np.arange(4800) / 4)
        frame = av.AudioFrame.from_ndarray(samples, format="s16", layout="mono")
        frame.rate, frame.time_base, frame.pts = 48000, Fraction(1, 48000), round(start * 48000)
        return stream.encode(frame) + stream.encode()

    return setup


def click_time(name):
    """Returns the seconds from the first picture to the burst."""
    with av.open(name) as file:
        for frame in file.decode(audio=0):
            level = np.abs(frame.to_ndarray()[0]) / (1 if "flt" in frame.format.name else 32768)
            if level.max() > 0.3:
                return frame.time + np.argmax(level > 0.3) / frame.rate - float(times(name)[0])


def audio_packets(name):
    with av.open(name) as file:
        return [bytes(packet) for packet in file.demux(audio=0) if packet.size]


@each_suffix
@pytest.mark.parametrize(
    ("name", "codec", "start", "copied_to"),
    [
        ("in.mp4", "aac", 0, ".mp4 .mov .mkv"),
        ("in.mkv", "libopus", 0, ".mp4 .mkv .webm"),
        ("in.mov", "pcm_s16le", 0.1, ".mov .mkv"),
        ("in.avi", "pcm_s16le", 0, ".mov .mkv .avi"),
    ],
)
def test_audio_stays_in_step(suffix, name, codec, start, copied_to):
    source = make(name, NOISE, "libx264", "yuv420p", setup=with_click(codec, start), bf="0")
    warnings = copy(source, out := "out" + suffix)
    assert click_time(out) == pytest.approx(0.3 + start, abs=0.003)
    assert times(out) == [Fraction(index, 25) for index in range(12)]
    assert ("re-encoded" in str(warnings)) == (suffix not in copied_to)
    if suffix in copied_to:
        assert b"".join(audio_packets(out)) == b"".join(audio_packets(name))


def test_tags_that_are_not_utf_8_do_no_harm():
    def tagged(video):
        video.container.metadata["title"] = video.metadata["title"] = "cafe!"
        audio = video.container.add_stream("pcm_s16le", 48000, layout="mono")
        audio.metadata["title"] = "cafe!"

    source = make("in.mkv", setup=tagged)
    source.write_bytes(source.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    copy(source, "out.mkv")
    assert np.array_equal(list(read_frames(Path("out.mkv"))), NOISE)


def test_subtitles_are_noted():
    Path("words.srt").write_text("1\n00:00:00,000 --> 00:00:00,200\nHello\n")

    def setup(video):
        packet = next(words.demux())
        packet.stream = video.container.add_stream_from_template(packet.stream)
        return [packet]

    with av.open("words.srt") as words:
        assert copy(make("in.mkv", setup=setup), "out.mp4") == ["subtitles were dropped"]


@pytest.mark.parametrize("name", ["in.mkv", "in.avi"])
def test_a_truncated_file_gives_its_start_and_a_notice(name):
    source = make(name)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    assert "header says 0.48 s" in str(copy(source, "out.mkv"))
    assert 4 <= len(rgb("out.mkv")) <= 6
    assert np.array_equal(rgb("out.mkv")[:4], NOISE[:4])


@functools.cache
def jpeg(width, height):
    Image.new("L", (width, height), 90).save(data := io.BytesIO(), "JPEG")
    return data.getvalue()


def test_a_change_of_size_is_scaled_back():
    Path("in.mjpeg").write_bytes(jpeg(48, 32) * 3 + jpeg(64, 64) * 2)
    assert "another size" in str(copy(Path("in.mjpeg"), "out.mkv"))
    assert rgb("out.mkv").shape == (5, 32, 48, 3)


@pytest.mark.parametrize("late", [(8200, 16), (8200, 8200)])
@pytest.mark.parametrize("first", [0, 9])
def test_a_frame_over_the_limit_is_refused(first, late):
    with av.open("in.avi", "w") as file:
        stream = file.add_stream("mjpeg", 25, width=48, height=32, pix_fmt="yuvj420p")
        for index, data in enumerate([jpeg(48, 32)] * first + [jpeg(*late)]):
            packet = av.Packet(data)
            packet.stream, packet.pts, packet.dts = stream, index, index
            file.mux(packet)
    with pytest.raises(InputError, match=r"in\.avi holds a frame.*limit of 8192"):
        list(read_frames(Path("in.avi")))


def test_a_declared_size_over_the_limit_is_refused_before_decoding(monkeypatch):
    source = make("in.mkv", np.zeros((1, 16, 8200, 3), np.uint8))
    monkeypatch.delattr("allweather.media.video._Reader")
    with pytest.raises(InputError, match="8200 × 16 pixels"):
        next(read_frames(source))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "not a video",
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["in.mp4", "in.m3u8"])
def test_junk_and_playlists_are_refused(name, text):
    make("other.ts", NOISE, "libx264", "yuv420p")
    Path(name).write_text(text)
    with pytest.raises(InputError, match=f"{name} cannot be read as a video"):
        next(read_frames(Path(name)))


@pytest.mark.parametrize("name", ["concat:a|b.mkv", "file:a.mkv", "100%d é.mkv"])
def test_names_are_only_names(name):
    copy(make("in.mkv").rename(name), "subfile:" + name)
    assert np.array_equal(list(read_frames(Path("subfile:" + name))), NOISE)


def test_report_clips_play_in_browsers():
    write_clip(Path("clip.mp4"), ORANGE[:, :31, :45], 20)
    assert decode("clip.mp4")[0].format.name == "yuv420p"
    assert np.abs(rgb("clip.mp4") - ORANGE[:, :, :46]).max() <= 4
    assert times("clip.mp4") == [0, Fraction(1, 20), Fraction(1, 10)]


def test_a_dropped_interlace_flag_is_told():
    source = make("in.ts", codec="libx264", pixels="yuv420p", flags="+ildct+ilme")
    assert decode(source)[0].interlaced_frame
    (warning,) = copy(source, "out.mp4")
    assert "interlaced" in warning
