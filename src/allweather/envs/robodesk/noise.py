"""RoboDesk's distractors, as in Denoised MDPs (Wang et al. 2022). They know no simulator.

Each has a separate random stream, and moves on once an env step.
"""

import functools
import math

import numpy as np

from allweather.corruptions.backgrounds import Clips

TILE = 60
POOL, EXCERPT = 1000, 250


class Television:
    """Two streams side by side, which scroll by a pixel a step.

    Each plays a pool of 1000 frames, made of the starts of four clips, from a random place.
    """

    def __init__(self, rng: np.random.Generator, clips: Clips) -> None:
        self.name = "|".join(dict.fromkeys(map(clips.name, range(2 * POOL // EXCERPT))))
        self._starts, self._step = rng.integers(POOL, size=2), 0
        self._open = functools.lru_cache(2)(lambda number: clips.open(number, (TILE, TILE)))

    def advance(self) -> None:
        self._step += 1

    def picture(self) -> np.ndarray:
        """Returns (60, 120, 3) floats, 0 to 255."""
        tiles = []
        for stream, start in enumerate(self._starts.tolist()):
            excerpt, frame = divmod((start + self._step) % POOL, EXCERPT)
            tiles.append(enhanced(self._open(2 * excerpt + stream)(frame)))
        return np.roll(np.hstack(tiles), self._step, axis=1)


def enhanced(frame: np.ndarray) -> np.ndarray:
    """Raises a frame's contrast and sharpens it."""
    x = (127 + 1.37 * (frame.astype(np.float32) - 127)).clip(0, 255)
    edged = np.pad(x, ((1, 1), (1, 1), (0, 0)), mode="reflect")
    around = edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]
    return (3 * x - 0.5 * around).clip(0, 255)


def greened(picture: np.ndarray, reading: float) -> np.ndarray:
    """Returns the TV's texture, uint8, for a reading of the green button's sensor."""
    w = min(max(0.75 * reading, 0), 1)
    texture = picture.copy()
    texture[..., 1] = (1 - w) * picture[..., 1] + 255 * w
    return texture.round().astype(np.uint8)


class ButtonNoise:
    """A slow drift and a hiss on each of the three buttons' sensors."""

    KAPPA = math.sqrt(0.96)

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._drift = rng, rng.standard_normal(3)
        self._read()

    def advance(self) -> None:
        self._drift = self.KAPPA * self._drift + (1 - self.KAPPA) * self._rng.standard_normal(3)
        self._read()

    def _read(self) -> None:
        self.error = 0.295 * self._drift + 0.0125 * self._rng.standard_normal(3)


def opacity(reading: np.ndarray) -> np.ndarray:
    """How bright an indicator is, or if negative, how dark."""
    return (6 * (reading - 0.12) + 0.4).clip(-1, 1)


class Flicker:
    """The brightness of the three lights."""

    OMEGA = np.sqrt([1, 8, 28]) / 15
    HEADLIGHT = 0.9

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._phase = rng, rng.standard_normal(3) - self.OMEGA
        self.advance()

    def advance(self) -> None:
        self._phase = self._phase + self.OMEGA
        self.diffuse = self._rng.normal(0.3 * np.sin(self._phase) - 0.15, 0.15).clip(0, 1)


class Swing:
    """The three lights' ways round their circles."""

    RADII = np.array([0.5, 0.707, 1])
    MU = np.sqrt([5, 1, 1 / 3]) / 30

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self.angle = rng, rng.uniform(0, 2 * np.pi, 3)

    def advance(self) -> None:
        self.angle = self.angle + self._rng.normal(self.MU, self.MU / 2).clip(0, 0.8)

    def offsets(self) -> np.ndarray:
        """Returns (3 lights, 3), in metres."""
        circle = np.stack([np.cos(self.angle), np.sin(self.angle), np.zeros(3)], axis=1)
        return self.RADII[:, None] * circle


class Jitter:
    """Two walks, which are pulled back where they stray: of the camera, and of its aim."""

    REACH, PUSH = 0.075, 0.005

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self.p = rng.normal(0, self.REACH / math.sqrt(3), (2, 3))
        self.v = rng.normal(0, self.PUSH, (2, 3))

    def advance(self) -> None:
        strayed = np.linalg.norm(self.p, axis=1, keepdims=True) >= self.REACH
        acceleration = np.where(strayed, -0.1 * self.p, self._rng.normal(0, self.PUSH, (2, 3)))
        self.v = math.sqrt(0.9) * (self.v + 0.5 * acceleration)
        self.p = self.p + 0.5 * self.v

    def offsets(self) -> np.ndarray:
        """Returns those of the camera and of the point that it looks at, (2, 3) in metres."""
        return np.array([[0.3], [0.65]]) * self.p
