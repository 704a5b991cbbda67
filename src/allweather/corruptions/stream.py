"""`Stream`: a suite applied to one sequence of frames."""

import numpy as np

from allweather.core.devices import make_fork_safe
from allweather.core.frames import check_frames
from allweather.core.seeds import derive_rng
from allweather.corruptions.operators import OPERATORS, apply_operator
from allweather.corruptions.schedule import Walk
from allweather.corruptions.suites import get_suite


class Stream:
    """Corrupts consecutive frames under a suite's schedule.

    Args:
        suite: "clean", "vdcs", or an operator such as "rain" or "rain@0.9".
        seed: Fixes the schedule and the noise. The default is a fresh stream.
        fixed_pixels: Keeps lengths and counts as at 84 px instead of scaling them to the frame.

    Attributes:
        corruption: The name of the operator on the last frame, or "clean".
        severity: Its severity.

    >>> stream = Stream("low_light", seed=0)
    >>> clip = stream(np.full((10, 84, 84, 3), 200, np.uint8))
    >>> clip.shape, stream.corruption, 0.63 <= stream.severity <= 0.77
    ((10, 84, 84, 3), 'low_light', True)
    """

    def __init__(self, suite: str, seed: int | None = None, *, fixed_pixels: bool = False) -> None:
        make_fork_safe()
        self.suite, self._fixed_pixels = get_suite(suite), fixed_pixels
        self._rng = np.random.default_rng()
        self.reset(seed)

    def reset(self, seed: int | None = None) -> None:
        """Starts a sequence: the one that `seed` names, or else the stream's next."""
        if seed is not None:
            self._rng = derive_rng(seed, "corruption")
        self._noise, *schedules = self._rng.spawn(1 + len(self.suite.chains))
        self._walks = [Walk(c, rng) for c, rng in zip(self.suite.chains, schedules, strict=True)]
        self.corruption, self.severity = "clean", 0.0

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Returns the next frame, (H, W, 3) uint8, or the next T, (T, H, W, 3), corrupted."""
        result = np.array(check_frames(frames), order="C")
        for frame in result.reshape(-1, 1, *frames.shape[-3:]):
            modes = [next(walk) for walk in self._walks]
            for name, severity in modes:
                seeds = [int(self._noise.integers(2**63))]
                frame[:] = apply_operator(
                    OPERATORS[name], frame, severity, seeds, self._fixed_pixels
                )
            if modes:
                self.corruption = "+".join(mode.corruption for mode in modes)
                self.severity = max(mode.severity for mode in modes)
        return result
