"""Changes to the scene itself: new colours, or a video behind the agent."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np


class Palette(NamedTuple):
    """RGB in [0, 1] of the agent, the floor's darker squares and the top of the sky."""

    agent: np.ndarray
    floor: np.ndarray
    sky: np.ndarray


STOCK_PALETTE = Palette(*np.array([[0.7, 0.5, 0.3], [0.1, 0.2, 0.3], [0.4, 0.6, 0.8]]))


@dataclass(frozen=True)
class Colours:
    """DMC-GB's colours: for each episode, the stock ones plus N(0, spread²) in each channel."""

    name: str
    spread: float

    def palette(self, rng: np.random.Generator) -> Palette:
        """Draws an episode's colours."""
        return Palette(*rng.normal(STOCK_PALETTE, self.spread).clip(0, 1))


@dataclass(frozen=True)
class Video:
    """A video in place of the sky, and perhaps of the floor.

    Attributes:
        name: The suite's name.
        floor: Where the floor stays: on all tasks, on none, or on those whose agent treads on it.
        clips: How many clips the episodes take in turn. None means all that there are.
        grey: Whether the clips lose their colour.
        random_start: Whether an episode starts at a random frame of its clip, not at the first.
    """

    name: str
    floor: Literal["always", "never", "trodden"]
    clips: int | None
    grey: bool = False
    random_start: bool = False

    def keeps_floor(self, trodden: bool) -> bool:
        """Whether the floor stays on a task whose agent treads on it, or on one whose does not."""
        return self.floor == "always" or (self.floor == "trodden" and trodden)


SceneChange = Colours | Video
