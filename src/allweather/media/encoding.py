"""Writing footage as video through PyAV, a frame at a time. The file's suffix picks the format."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from allweather.core.errors import AllweatherError
from allweather.core.imports import require
from allweather.media import matroska
from allweather.media.audio import Audio
from allweather.media.footage import Footage, Frame
from allweather.media.video import (
    FULL_RANGE,
    PRECISE,
    RGB_MATRIX,
    file_url,
    open_container,
    open_video,
    video_stream,
)


class _Codec(NamedTuple):
    """An encoder, its options, and those added for a faithful copy or for a compact one."""

    name: str
    options: dict[str, str]
    faithful: dict[str, str]
    compact: dict[str, str]


# A fixed quantiser, because rate control spends least on what looks like noise. No B-frames,
# because reordered frames upset MP4's durations at a variable rate.
_H264 = _Codec(
    "libx264",
    {"preset": "veryfast", "bf": "0"},
    {"qp": "10", "tune": "grain", "psy": "0"},
    {"crf": "24", "thread_type": "frame"},  # which encodes while the next frames are made
)
_VP9 = _Codec(
    "libvpx-vp9",
    {"deadline": "realtime", "cpu-used": "6", "row-mt": "1", "lag-in-frames": "0", "b": "0"},
    {"crf": "4", "qmin": "4", "qmax": "4"},
    {"crf": "32"},
)
# Readers take H.264 in AVI to be a frame late.
_MJPEG = _Codec("mjpeg", {}, {"qmin": "1", "qmax": "1"}, {"qmin": "5", "qmax": "5"})
_FFV1 = _Codec("ffv1", {"level": "3"}, {}, {})
VIDEO_OUTPUTS = {".mp4": _H264, ".mov": _H264, ".mkv": _FFV1, ".webm": _VP9, ".avi": _MJPEG}
LOSSLESS = ".mkv"

_MATROSKA = (".mkv", ".webm")


def write_video(path: Path, footage: Footage, compact: bool = False, keyframes: int = 0) -> None:
    """Writes footage in place, with its timing, its colour tags and its original's audio.

    Args:
        path: Ends in one of `VIDEO_OUTPUTS`. A .mkv is lossless RGB; the rest are YUV 4:4:4, close
            enough to lossless that noise survives.
        footage: At least one frame.
        compact: Compresses as usual instead, in 4:2:0 if the sides are even. No effect on .mkv.
        keyframes: The most frames from one keyframe to the next, or 0 for the encoder's choice.
    """
    suffix = path.suffix.lower()
    first = next(footage.frames)
    with _writing(path, footage) as output, contextlib.ExitStack() as stack:
        video = _Encoder(output, suffix, footage, first, compact, keyframes)
        audio = None
        if footage.original:
            source = stack.enter_context(open_container(footage.original))
            audio = Audio(source, output, video.start, footage)
        for frame in itertools.chain([first], footage.frames):
            video.write(frame)
            if audio:
                audio.write_until(frame.time)
        video.write(None)
        if audio:
            audio.finish()
    if video.display_shape:
        matroska.set_display_shape(path, video.display_shape)


def join_videos(parts: Sequence[Path], original: Path, path: Path) -> None:
    """Joins copies of consecutive parts of a video, without decoding them, and adds its audio."""
    with (
        open_video(original) as footage,
        open_container(original) as source,
        _writing(path, footage) as output,
    ):
        with open_container(parts[0]) as first:
            stream = output.add_stream_from_template(first.streams.video[0])
        audio = Audio(source, output, Fraction(0), footage)
        for part in parts:
            with open_container(part) as container:
                for packet in filter(lambda packet: packet.size, container.demux(video=0)):
                    # FFmpeg 7 reads 0 for the last frame of a part that starts late.
                    packet.duration = packet.duration or round(1 / footage.fps / packet.time_base)
                    time, packet.stream = packet.pts * packet.time_base, stream
                    output.mux(packet)
                    audio.write_until(time)
        audio.finish()


def pixel_format(size: Sequence[int], compact: bool) -> str:
    """That of a lossy video with frames of (H, W)."""
    return "yuv420p" if compact and size[0] % 2 == size[1] % 2 == 0 else "yuv444p"


@contextlib.contextmanager
def _writing(path: Path, footage: Footage) -> Iterator[Any]:
    av, suffix = require("av", "Video", "use images"), path.suffix.lower()
    try:
        with av.open(file_url(path), "w", container_options=_options(suffix, footage)) as output:
            yield output
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # such as a full disk
            raise OSError(error.errno, error.strerror, str(path.parent)) from None
        raise AllweatherError(
            f"Writing {footage.original or 'the frames'} as {suffix} in {path.parent} failed "
            f"({error.strerror}). Try another ending, such as .mkv."
        ) from None


def _options(suffix: str, footage: Footage) -> dict[str, str]:
    if suffix in _MATROSKA:
        # Left to itself, FFmpeg delays the video to make room for an audio encoder's lead-in.
        return {"avoid_negative_ts": "disabled", "write_crc32": "0"}
    # A late start is stored in the movie's own unit, by default a whole millisecond.
    return {} if suffix == ".avi" else {"movie_timescale": str(footage.tick.denominator)}


def _avi_tick(footage: Footage) -> Fraction:
    """Returns the period of an AVI's slots: a frame's if that fits all times, else a part of it."""
    period = 1 / footage.fps
    if footage.tick >= Fraction(1, 240):
        return footage.tick
    if footage.original:
        with open_container(footage.original) as source:
            stream = video_stream(footage.original, source)
            stamps = (p.pts for p in source.demux(stream) if p.pts is not None)
            origin = next(stamps, 0)
            slots = ((stamp - origin) * footage.tick / period for stamp in stamps)
            if all(abs(slot - round(slot)) * period <= footage.tick for slot in slots):
                return period
    return period / max(int(period * 1000), 1)


class _Encoder:
    """The video stream of an output container.

    Attributes:
        start: The time that becomes zero in the file.
        display_shape: What `matroska.set_display_shape` must still record, if anything.
    """

    def __init__(
        self,
        output: Any,
        suffix: str,
        footage: Footage,
        first: Frame,
        compact: bool,
        keyframes: int,
    ) -> None:
        from av.video.reformatter import VideoReformatter

        codec = VIDEO_OUTPUTS[suffix]
        height, width = first.pixels.shape[:2]
        self._output = output
        self._scaler = VideoReformatter()
        self._colors = footage.colors
        self._tick = footage.tick
        self.start = Fraction(0)
        self.display_shape: Fraction | None = None
        self._stamp: int | None = None
        self._durations: dict[int, int] = {}
        if suffix == ".avi":
            self._tick = _avi_tick(footage)
            self.start = first.time
            if self.start:
                footage.warn(f"AVI starts at zero, so times are {float(self.start):g} s less")

        options = codec.options | (codec.compact if compact else codec.faithful)
        if keyframes:
            options["g"] = str(keyframes)
        self._stream = stream = output.add_stream(codec.name, footage.fps, options)
        context = stream.codec_context
        context.height, context.width = height, width
        context.time_base = self._tick
        context.pix_fmt = pixel_format((height, width), compact)
        if suffix == LOSSLESS:
            context.pix_fmt = "bgr0"
            self._colors = self._colors._replace(colorspace=RGB_MATRIX, color_range=FULL_RANGE)
        elif codec is _MJPEG:  # JPEG is always BT.601 in full range
            self._colors = self._colors._replace(colorspace=5, color_range=FULL_RANGE)
        for name, value in self._colors._asdict().items():
            setattr(context, name, value)
        if footage.aspect:
            context.sample_aspect_ratio = footage.aspect
            if suffix in _MATROSKA and footage.aspect != 1:
                stream.metadata["title"] = matroska.PADDING
                self.display_shape = footage.aspect * width / height

    def write(self, frame: Frame | None) -> None:
        """Encodes a frame, or with None what the encoder still holds."""
        for packet in self._stream.encode(frame and self._picture(frame)):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._output.mux(packet)

    def _picture(self, frame: Frame) -> Any:
        import av

        picture = av.VideoFrame.from_ndarray(frame.pixels, format="rgb24")
        # The scaler converts to the matrix that the frame is tagged with.
        picture.colorspace = self._colors.colorspace
        picture = self._scaler.reformat(
            picture,
            format=self._stream.codec_context.pix_fmt,
            interpolation=PRECISE,
            src_colorspace=RGB_MATRIX,
            dst_color_range=self._colors.color_range,
        )
        picture.color_range = self._colors.color_range
        stamp = round((frame.time - self.start) / self._tick)
        self._stamp = stamp if self._stamp is None else max(stamp, self._stamp + 1)
        picture.pts = self._stamp
        picture.time_base = self._tick
        self._durations[self._stamp] = max(round(frame.duration / self._tick), 1)
        return picture
