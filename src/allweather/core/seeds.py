"""Independent random streams from one seed."""

import hashlib
import os
from typing import Any

import numpy as np

from allweather.core.errors import check_int


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Returns a 63-bit seed for one purpose, unrelated to those for any other.

    Evaluation, collection and training each derive theirs under their own name, so giving
    them all the same `--seed` does not make them meet the same episodes.
    """
    text = "/".join(map(str, (check_int("seed", seed, 0), *purpose)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


def derive_rng(seed: int, *purpose: str | int) -> np.random.Generator:
    """Returns a NumPy generator on the stream that `derive_seed` names."""
    return np.random.default_rng(derive_seed(seed, *purpose))


def episode_seed(seed: int, purpose: str, episode: int) -> int:
    """Returns the seed for `env.reset` of an episode: consecutive numbers, below 2**31."""
    return derive_seed(seed, purpose) % 2**30 + episode


class EpisodeSeeds:
    """Follows an environment's resets, of which only some give a seed.

    Until one does, a copy of it (by deepcopy, pickle or fork) draws a stream of its own.

    Attributes:
        number: The last seed, plus the resets since. Taken modulo n, it makes consecutive
            episodes cover n choices evenly.
    """

    def __init__(self, *purpose: str) -> None:
        self._purpose = purpose
        self._is_seeded = False
        self._draw_entropy()

    @property
    def is_unseeded_copy(self) -> bool:
        """Whether its last stream, which no seed chose, is also that of its original."""
        return not self._is_seeded and self._pid != os.getpid()

    def start(self, seed: int | None) -> np.random.Generator:
        """Returns the random stream of the episode that `seed` names, or else of the next one."""
        if seed is not None:
            self._rng = derive_rng(seed, *self._purpose)
            self.number = int(seed)
            self._is_seeded = True
        elif self.is_unseeded_copy:
            self._draw_entropy()
        else:
            self.number += 1
        return self._rng.spawn(1)[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pid": None}

    def _draw_entropy(self) -> None:
        self._rng = np.random.default_rng()
        self.number = int(self._rng.integers(2**30))
        self._pid = os.getpid()
