"""Carrying a recording's audio into a new file: copied if its format allows, else re-encoded."""

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from allweather.media.footage import Clock, Footage

_COMMON = ("aac", "mp3", "ac3", "eac3", "alac")
_PCM = ("pcm_u8", "pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be", "pcm_s32le", "pcm_f32le")
# For each container, the codecs that are copied and the encoder for the rest.
_CODECS = {
    "mp4": ((*_COMMON, "opus", "flac"), "aac"),
    "mov": ((*_COMMON, *_PCM), "aac"),
    "matroska": ((*_COMMON, *_PCM, "mp2", "dts", "opus", "vorbis", "flac"), "flac"),
    "webm": (("opus", "vorbis"), "libopus"),
    "avi": (("mp2", "mp3", "ac3", "pcm_u8", "pcm_s16le", "pcm_s24le"), "pcm_s16le"),
}
_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}
_RATE, _BITS_PER_CHANNEL = 48000, 96000


class Audio:
    """Every audio stream of `source`, written to `output` in step with the video.

    Args:
        source: An open input container that nothing else reads.
        output: An output container whose header is not yet written.
        start: The time in the source that becomes zero in the output.
        footage: Takes the warnings.
    """

    def __init__(self, source: Any, output: Any, start: Fraction, footage: Footage) -> None:
        self._footage = footage
        self._reached = -math.inf
        self._tracks: dict[int, _Track] = {}
        copied, encoder = _CODECS[output.format.name]
        if output.format.name == "avi" and (start or source.format.name != "avi"):
            copied = ()  # AVI has no timestamps for audio, so it must be cut or padded to fit
        for stream in source.streams.audio:
            decoder = stream.codec_context
            if not (decoder and decoder.rate and decoder.channels):
                footage.warn("sound in an unknown format was dropped")
            elif (codec := decoder.codec.canonical_name) in copied:
                self._tracks[stream.index] = _Track(stream, output.add_stream_from_template(stream))
            else:
                footage.warn(f"its {codec} sound was re-encoded as {encoder.removeprefix('lib')}")
                if decoder.channels not in _LAYOUTS:
                    footage.warn(f"its {decoder.channels} sound channels were mixed to stereo")
                self._tracks[stream.index] = _Recoded(stream, output, encoder, start)
        self._packets = self._read(source) if self._tracks else iter(())

    def write_until(self, time: Fraction | float) -> None:
        """Writes the audio up to a time in the source."""
        while self._reached < time and (packet := next(self._packets, None)) is not None:
            track = self._tracks[packet.stream.index]
            tick = packet.time_base
            stamp = track.clock(packet.pts, (packet.duration or 0) * tick)
            packet.pts = packet.dts = round(stamp / tick)
            self._reached = float(stamp)
            if not track.write(packet):
                self._footage.warn("damaged sound was dropped")

    def finish(self) -> None:
        """Writes the rest."""
        self.write_until(math.inf)
        for track in self._tracks.values():
            track.finish()

    def _read(self, source: Any) -> Iterator[Any]:
        import av

        with contextlib.suppress(av.FFmpegError):  # the video's reader reports a damaged end
            yield from (packet for packet in source.demux(list(self._tracks)) if packet.size)


class _Track:
    """An audio stream that is copied."""

    def __init__(self, source: Any, stream: Any) -> None:
        self._stream = stream
        self.clock = Clock(source.time_base)
        stream.disposition = source.disposition.value
        for key in {"language", "title"} & set(source.metadata):
            stream.metadata[key] = source.metadata[key]

    def write(self, packet: Any) -> bool:
        """Writes a packet, or returns False if it is damaged."""
        if packet.is_corrupt:
            return False
        packet.stream = self._stream
        self._stream.container.mux(packet)
        return True

    def finish(self) -> None:
        """Writes what is held back."""


class _Recoded(_Track):
    """An audio stream that is decoded and encoded. Gaps in it become silence."""

    def __init__(self, source: Any, output: Any, codec: str, start: Fraction) -> None:
        decoder = source.codec_context
        rate = _RATE if codec in ("aac", "libopus") else decoder.rate  # these take few rates
        stream = output.add_stream(codec, rate, layout=_LAYOUTS.get(decoder.channels, "stereo"))
        stream.codec_context.time_base = Fraction(1, rate)
        stream.codec_context.bit_rate = _BITS_PER_CHANNEL * stream.codec_context.channels
        super().__init__(source, stream)
        self._start = start
        self._pad = output.format.name == "avi"
        self._graph: Any = None
        self._kind: tuple[str, str, int] | None = None

    def write(self, packet: Any) -> bool:
        import av

        try:
            frames = packet.decode()
        except av.FFmpegError:
            return False
        for frame in frames:
            if self._kind != (kind := (frame.format.name, frame.layout.name, frame.rate)):
                self._convert(None)
                self._kind, self._graph = kind, self._converter(*kind, packet.time_base)
            if frame.pts is not None:
                frame.pts -= round(self._start / packet.time_base)
            self._convert(frame)
        return True

    def finish(self) -> None:
        self._convert(None)
        self._stream.container.mux(self._stream.encode())

    def _converter(self, samples: str, layout: str, rate: int, tick: Fraction) -> Any:
        import av

        graph = av.filter.Graph()
        encoder = self._stream.codec_context
        pad = ":first_pts=0" if self._pad and self._kind is None else ""
        source = f"sample_fmt={samples}:channel_layout={layout}:sample_rate={rate}:time_base={tick}"
        graph.link_nodes(
            graph.add("abuffer", source),
            graph.add("aresample", f"{encoder.rate}:async=1:min_hard_comp=0.02{pad}"),
            graph.add("aformat", f"f={encoder.format.name}:cl={encoder.layout.name}"),
            graph.add("abuffersink"),
        ).configure()
        return graph

    def _convert(self, frame: Any) -> None:
        """Encodes a frame, or with None what the converter still holds."""
        if self._graph is not None:
            self._graph.push(frame)
            with contextlib.suppress(BlockingIOError, EOFError):
                while True:
                    self._stream.container.mux(self._stream.encode(self._graph.pull()))
