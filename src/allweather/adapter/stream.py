"""`Adapter.stream`: an adapter with the memory of one camera."""

from typing import TYPE_CHECKING

import numpy as np

from allweather.adapter.backends.base import State
from allweather.adapter.shapes import shaped_like, to_rgb_batch

if TYPE_CHECKING:
    from allweather.adapter.runtime import Adapter


class AdapterStream:
    """Repairs the consecutive frames of one camera, each with the help of the earlier ones.

    A call takes the next frame, or several in order along the leading axes. A frame of another
    size starts anew. `Adapt`, `evaluate`, `restore` and `score` give these same frames.

    >>> from allweather import Adapter
    >>> stream = Adapter.load("dmc").stream()
    >>> [stream(frame).shape for frame in np.zeros((2, 84, 84), np.uint8)]
    [(84, 84), (84, 84)]
    """

    def __init__(self, adapter: "Adapter") -> None:
        self.adapter = adapter
        self._size: tuple[int, ...] = ()
        self._state: State = ()

    def reset(self) -> None:
        """Forgets the earlier frames. Call it when an episode starts."""
        self._state = ()

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Repairs frames into new ones of the same shape."""
        return self.with_confidence(frames)[0]

    def with_confidence(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns what a call does, and each frame's confidence if there is a monitor."""
        rgb, output = to_rgb_batch(frames), self.adapter.output
        if not len(rgb):
            return self.adapter.with_confidence(frames)
        if rgb.shape[1:3] != self._size:
            self._size, self._state = rgb.shape[1:3], ()
        steps, names = [], (output, "confidence")
        for frame in rgb:
            is_first = np.array([not self._state])
            made, self._state = self.adapter.step(frame[None], self._state, is_first, names)
            steps.append(made)
        results = {n: shaped_like(frames, n, np.concatenate([s[n] for s in steps])) for n in made}
        return results[output], results.get("confidence")
