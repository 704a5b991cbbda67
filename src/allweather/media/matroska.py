"""Recording the shape of a pixel in a .mkv or .webm file.

FFmpeg takes it from a field that PyAV cannot set. So the video track is given a title as padding,
and once the file is closed the title makes way for a display size. Nothing else moves.
"""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

PADDING = "room for the display size"

_SEGMENT, _TRACKS, _TRACK = map(bytes.fromhex, ("18538067", "1654ae6b", "ae"))
_TITLE, _VIDEO, _VOID = map(bytes.fromhex, ("536e", "e0", "ec"))
_WIDTH, _HEIGHT, _UNIT = map(bytes.fromhex, ("54b0", "54ba", "54b2"))
_HEADER_BYTES = 2**16


def set_display_shape(path: Path, shape: Fraction) -> None:
    """Sets the first track's width over height. It needs `PADDING` as its title, and no CRCs."""
    with path.open("rb+") as file:
        header = file.read(_HEADER_BYTES)
        start, end = 0, len(header)
        for wanted in (_SEGMENT, _TRACKS, _TRACK):
            start, end = next((a, b) for tag, a, b in _spans(header, start, end) if tag == wanted)
        track = b""
        for tag, a, b in _spans(header, start, end):
            if tag == _VIDEO:
                video = {name: header[i:j] for name, i, j in _spans(header, a, b)}
                video[_WIDTH], video[_HEIGHT] = (n.to_bytes(4) for n in shape.as_integer_ratio())
                video[_UNIT] = b"\3"  # a ratio, not pixels
                track += _element(tag, b"".join(_element(*pair) for pair in video.items()))
            elif tag != _TITLE:
                track += _element(tag, header[a:b])
        spare = end - start - len(track)
        file.seek(start)
        file.write(track + _element(_VOID, bytes(spare - 2)))


def _spans(data: bytes, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yields each element's tag and the bounds of its content."""
    while start < end:
        # A tag, then a length. Each has a byte more than it has leading zero bits.
        middle = start + 9 - data[start].bit_length()
        width = 9 - data[middle].bit_length()
        content = middle + width
        tag, start = data[start:middle], content + int.from_bytes(data[middle:content]) % 128**width
        yield tag, content, start


def _element(tag: bytes, content: bytes) -> bytes:
    width = next(n for n in range(1, 9) if len(content) < 128**n - 1)
    return tag + (128**width + len(content)).to_bytes(width) + content
