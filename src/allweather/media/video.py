"""Reading video through PyAV, a frame at a time. PyAV is imported only when a file is opened."""

import collections
import contextlib
import errno
import heapq
import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core.errors import InputError
from allweather.core.imports import require
from allweather.media.footage import Clock, Colors, Footage, Frame, check_sides, too_large
from allweather.media.frames import MAX_SIDE, Size

VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".3gp", ".mpg", ".mpeg", ".ts", ".mts"),
    *(".m2ts", ".wmv", ".flv", ".ogv", ".mxf", ".y4m", ".h264", ".h265", ".hevc", ".mjpeg"),
    *(".mjpg", ".264", ".265", ".3g2", ".asf", ".f4v", ".m2v", ".vob"),
)
# FFmpeg picks a format by content. None of these opens another file, as playlists do.
_FORMATS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,m4v,asf,flv,ogg,mxf,yuv4mpegpipe,h264,hevc,mjpeg,"
    "jpeg_pipe,gif"
)
_LIMIT = {"max_pixels": str(MAX_SIDE**2)}
_YUV_MATRICES = (1, 2, 4, 5, 6, 7, 9)  # those that FFmpeg converts; 2 is untagged
_MAX_B_FRAMES = 16
_WHITE_OF_12_BITS = 16  # in 16 bits that were reduced to 8
# Flags of FFmpeg's scaler. The second adds ACCURATE_RND, FULL_CHR_H_INT and FULL_CHR_H_INP.
BILINEAR, PRECISE = 0x2, 0x46002
# Values of `Colors`. PyAV before 17 converts as BT.601 in limited range unless it is told of a
# difference between the two sides, so each conversion names the matrix of its RGB side.
RGB_MATRIX, FULL_RANGE = 0, 2


def read_frames(path: Path, size: Size | None = None) -> Iterator[np.ndarray]:
    """Yields the frames of `open_video`, upright, as (H, W, 3) uint8 RGB."""
    with open_video(path, size) as footage:
        for frame in footage.frames:
            yield frame.pixels


@contextlib.contextmanager
def open_video(
    path: Path,
    size: Size | None = None,
    precise: bool = False,
    alpha: bool = False,
    start: float = 0,
) -> Iterator[Footage]:
    """Opens a video that has at least one frame.

    Args:
        path: The file. If it is damaged, the frames that can be decoded are given.
        size: Scales the frames bilinearly to this (H, W).
        precise: For frames that go back to YUV. FFmpeg's usual conversion to RGB, which other
            programs also show, rounds down by about one level, and each copy would be darker.
        alpha: Gives (H, W, 4) RGBA frames, as masks need.
        start: Begins at the last keyframe that is no later than these seconds.
    """
    # Opening decodes a few frames, so the sizes are first read with every decoder barred.
    with open_container(path, codec_whitelist="none") as container:
        declared = video_stream(path, container).codec_context
        check_sides(path, declared.width, declared.height)
    with open_container(path) as container:
        if start:
            stream = video_stream(path, container)
            container.seek(round(start / stream.time_base), stream=stream)
        yield _Reader(path, container, size, precise, alpha).footage


def file_url(path: Path) -> str:
    """Returns a name that FFmpeg takes as this file, even if it reads like `http:` or `pipe:`."""
    return f"file:{path.absolute()}"


def open_container(path: Path, **options: str) -> Any:
    """Opens one local file, and nothing that it refers to, as a PyAV container."""
    av = require("av", "Video", "use images")
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Check the name.")
    options |= {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
    # Tags may not be UTF-8. From 19 on PyAV bears that, and has no such option.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        return av.open(file_url(path), options=_LIMIT, container_options=options, **lenient)
    except av.FFmpegError as error:
        raise _unreadable(path, error.strerror) from None


def video_stream(path: Path, container: Any) -> Any:
    """Returns the first video stream that is not a cover picture."""
    for stream in container.streams.video:
        if stream.codec_context and not stream.disposition & stream.disposition.attached_pic:
            return stream
    raise _unreadable(path, "it has no video in a known codec")


def _unreadable(path: Path, reason: object) -> InputError:
    return InputError(
        f"{path} cannot be read as a video ({reason}). Check that it is a whole recording, "
        "and not a playlist."
    )


class _Reader:
    """Decodes, times and rotates the frames of an open container."""

    def __init__(
        self, path: Path, container: Any, size: Size | None, precise: bool, alpha: bool
    ) -> None:
        import av

        self._av_error = av.FFmpegError
        self._path = path
        self._container = container
        self._scaler = av.video.reformatter.VideoReformatter()
        self._is_avi = container.format.name == "avi"
        self._flags = PRECISE if precise else BILINEAR
        self._layout = "rgba" if alpha else "rgb24"
        self._stream = stream = video_stream(path, container)
        stream.codec_context.options = dict(_LIMIT)
        fps = Fraction(stream.guessed_rate or stream.average_rate or 25)
        self.footage = footage = Footage(iter(()), fps, Fraction(stream.time_base), original=path)

        decoded = self._decode()
        first = next(decoded, None)
        if first is None:
            raise _unreadable(path, "no frame could be decoded")
        self._stored = first.height, first.width
        self._swap, self._down, self._across = self._orientation(first)
        self._size = (size[::-1] if self._swap else size) if size else self._stored
        if aspect := stream.sample_aspect_ratio:
            footage.aspect = Fraction(aspect) ** (-1 if self._swap else 1)
        footage.colors = _colors(first, stream.codec_context)
        self._bits = max(part.bits for part in first.format.components)
        self._brightest = 0
        self._warn_of_losses(first.format)
        footage.frames = self._frames(itertools.chain([first], decoded))

    def _warn_of_losses(self, layout: Any) -> None:
        warn = self.footage.warn
        streams = self._container.streams
        if self._bits > 8:
            warn(f"{self._bits}-bit colour was reduced to 8 bits")
        tags = {key.lower(): value for key, value in self._stream.metadata.items()}
        in_planes = not layout.has_palette and any(part.is_alpha for part in layout.components)
        if in_planes or tags.get("alpha_mode") == "1":  # WebM keeps its alpha beside the frames
            warn("the alpha channel was dropped")
        others = {
            "subtitles": streams.subtitles,
            "further video streams": streams.video[1:],
            "data streams": streams.data,
        }
        for name in filter(others.get, others):
            warn(f"{name} were dropped")

    def _orientation(self, frame: Any) -> tuple[bool, int, int]:
        """Returns whether to swap the axes, then the direction of the rows and of the columns."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return False, 1, 1
        # The matrix shows the pixel (x, y) at (a·x + c·y, b·x + d·y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if min(abs(a), abs(b)) > 0.02 * max(abs(a), abs(b)):
            self.footage.warn("its rotation was rounded to a right angle")
        swap = abs(b) > abs(a)
        down, across = (b, c) if swap else (d, a)
        return swap, -1 if down < 0 else 1, -1 if across < 0 else 1

    def _packets(self) -> Iterator[Any]:
        length = max(self._path.stat().st_size, 1)
        try:
            for packet in self._container.demux(self._stream):
                if packet.size:  # an empty one would end the decoding
                    # Headers can be wrong about the length; a place in the file cannot.
                    self.footage.progress = max(self.footage.progress, (packet.pos or 0) / length)
                    if self._is_avi:  # it has no times of display; FFmpeg's guesses run late
                        packet.pts = packet.dts
                    yield packet
        except self._av_error:
            self.footage.warn("its damaged end was dropped")
        yield None

    def _decode(self) -> Iterator[Any]:
        decoder = self._stream.codec_context
        for packet in self._packets():
            try:
                frames = decoder.decode(packet)
            except self._av_error as error:
                # A decoder that refuses a size under `max_pixels` keeps it, or else zeroes it.
                check_sides(self._path, decoder.width, decoder.height)
                if error.errno == errno.EINVAL and not decoder.width:
                    raise too_large(self._path) from None
                self.footage.warn("damaged frames were dropped")
                continue
            if (packet and packet.is_corrupt) or any(frame.is_corrupt for frame in frames):
                self.footage.warn("some frames are damaged, and were kept as they decode")
            for frame in frames:
                check_sides(self._path, frame.width, frame.height)
                yield frame

    def _stamped(self, frames: Iterator[Any]) -> Iterator[tuple[Any, int | None]]:
        """Pairs frames with their stamps. AVI's come in decoding order, so they are sorted."""
        shuffled = self._is_avi and self._stream.codec_context.has_b_frames
        waiting: collections.deque[Any] = collections.deque()
        stamps: list[int] = []
        for frame in itertools.chain(frames, [None]):
            if frame is not None:
                waiting.append(frame)
                if frame.pts is not None:
                    heapq.heappush(stamps, frame.pts)
            while len(waiting) > (_MAX_B_FRAMES if shuffled and frame is not None else 0):
                oldest = waiting.popleft()
                yield oldest, None if oldest.pts is None else heapq.heappop(stamps)

    def _frames(self, decoded: Iterator[Any]) -> Iterator[Frame]:
        footage = self.footage
        clock = Clock(footage.tick)
        last = None
        for frame, stamp in self._stamped(decoded):
            step = max(frame.duration or 0, 0) * footage.tick or 1 / footage.fps
            time = clock(stamp, step)
            if last:
                yield last._replace(duration=time - last.time)
            last = Frame(self._pixels(frame), time, step)
            if self._bits >= 16:
                self._brightest = max(self._brightest, int(last.pixels.max()))
        assert last
        if 0 < self._brightest <= _WHITE_OF_12_BITS:
            raise InputError(
                f"{self._path} uses at most 12 of its {self._bits} bits, so it would come out "
                "blank. Scale its values to the whole range, or give its frames as images."
            )
        yield last
        if clock.moved:
            footage.warn("timestamps that did not rise were moved")
        self._check_length(last)

    def _check_length(self, last: Frame) -> None:
        """Notes a file that was cut between two frames, which no decoder complains of."""
        stream = self._stream
        tick = self.footage.tick
        if self._is_avi:
            promised = stream.frames * tick
        elif stream.duration:
            promised = ((stream.start_time or 0) + stream.duration) * tick
        else:  # Matroska
            clock = stream.metadata.get("DURATION", "").split(":")
            try:
                promised = sum(Fraction(part) * 60**i for i, part in enumerate(reversed(clock)))
            except ValueError:
                return
        end = last.time + last.duration
        if promised - end > 3 / self.footage.fps:
            self.footage.warn(
                f"it ends at {float(end):.2f} s where its header says {float(promised):.2f} s, "
                "so it may be cut short"
            )

    def _pixels(self, frame: Any) -> np.ndarray:
        if (frame.height, frame.width) != self._stored:
            self.footage.warn("frames of another size were scaled to that of the first")
        if frame.interlaced_frame:
            self.footage.warn("it is interlaced; its fields stay woven, and the flag was dropped")
        height, width = self._size
        try:
            rgb = self._scaler.reformat(
                frame,
                width,
                height,
                self._layout,
                interpolation=self._flags,
                dst_colorspace=RGB_MATRIX,
                src_color_range=_color_range(frame),
            )
        except self._av_error:
            raise _unreadable(self._path, "its colours cannot be converted to RGB") from None
        pixels = rgb.to_ndarray().swapaxes(0, 1) if self._swap else rgb.to_ndarray()
        return np.ascontiguousarray(pixels[:: self._down, :: self._across])


def _colors(frame: Any, decoder: Any) -> Colors:
    """Returns a frame's tags, so that players treat a copy as they do the original."""
    tags = Colors(color_primaries=int(decoder.color_primaries), color_trc=int(decoder.color_trc))
    layout = frame.format
    if layout.is_rgb or len(layout.components) < 3 or frame.colorspace not in _YUV_MATRICES:
        return tags
    return tags._replace(colorspace=int(frame.colorspace), color_range=_color_range(frame))


def _color_range(frame: Any) -> int:
    """Returns the range that a frame is tagged with, or the one that its format implies."""
    is_full = frame.format.name.startswith("yuvj") or len(frame.format.components) < 3
    return FULL_RANGE if is_full else int(frame.color_range)
