"""Which pixels of a frame are not the still background."""

import numpy as np

from allweather.media.recordings import Span, scale_frame, scale_mask, shrunk, spread

THRESHOLD = 25
MEDIAN_FRAMES = 31
LARGEST_SIDE = 288


class Background:
    """The median of frames spread over a span: all that could be memorised of a fixed view.

    It is kept at no more than `LARGEST_SIDE` on the short side, to bound the memory.
    """

    def __init__(self, span: Span, side: int | None = None) -> None:
        self._size = shrunk(span.recording.size, min(side or LARGEST_SIDE, LARGEST_SIDE))
        indices = (span.start + place for place in spread([span.length], MEDIAN_FRAMES)[0])
        self._median = np.median(list(span.recording.read(indices, self._size)), axis=0)

    def moving(self, frame: np.ndarray) -> np.ndarray:
        """Returns (H, W) bool: where a channel of a frame is over `THRESHOLD` from the median."""
        distance = np.abs(scale_frame(frame, self._size) - self._median).max(-1)
        return scale_mask(distance > THRESHOLD, (frame.shape[0], frame.shape[1]))
