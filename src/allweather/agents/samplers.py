"""How a learner's batches are drawn from the replay."""

from dataclasses import dataclass
from typing import Any

from numpy.random import Generator
from torch import Tensor


@dataclass(frozen=True)
class Sampler:
    """Draws rows uniformly, each with a window of its episode.

    A window repeats its episode's first or last row rather than leave it, and `valid` is False
    there.

    Attributes:
        before: Rows of a window before the drawn one.
        after: Rows after it.
        inside: Windows end inside their episode wherever it is long enough.
        latents: Columns that the learner computes, and that checkpoints hold beside the episodes.
    """

    before: int = 0
    after: int = 0
    inside: bool = False
    latents: tuple[str, ...] = ()

    @property
    def length(self) -> int:
        """T, the rows of a window."""
        return self.before + 1 + self.after

    @property
    def min_rows(self) -> int:
        """How many rows the replay must hold first."""
        return 1

    def sample(self, replay: Any, rng: Generator, batch_size: int) -> dict[str, Tensor]:
        """Returns (B, T, ...) columns of the trainer's `Replay`."""
        return replay.windows(rng, batch_size, self)


class SequenceSampler(Sampler):
    """DreamerV3's: windows run on into the next episode, and new rows are served first.

    They have the columns `first` and `last` in place of `valid`.
    """

    @property
    def min_rows(self) -> int:
        return self.length

    def sample(self, replay: Any, rng: Generator, batch_size: int) -> dict[str, Tensor]:
        return replay.sequences(rng, batch_size, self.length)
