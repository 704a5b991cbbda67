"""The global random generators, which users' environments and policies may draw from."""

import random
import sys
from typing import Any

import numpy as np


class GlobalRngs:
    """Inside each `with`, Python's, NumPy's and PyTorch's global generators carry on a stream of
    their own, which starts as if each had been given `seed`. Outside, they are as they were.

    >>> with GlobalRngs(3):
    ...     random.random() == random.Random(3).random()
    True
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**32
        self._inside: dict[str, Any] = {}
        self._outside: dict[str, Any] = {}

    def __enter__(self) -> None:
        for name, (get_state, set_state, seed) in _generators().items():
            self._outside[name] = get_state()
            if name in self._inside:
                set_state(self._inside[name])
            else:
                seed(self._seed)

    def __exit__(self, *error: object) -> None:
        for name, (get_state, set_state, _) in _generators().items():
            if name in self._outside:
                self._inside[name] = get_state()
                set_state(self._outside.pop(name))


def _generators() -> dict[str, tuple[Any, Any, Any]]:
    """How to read, write and seed each generator that is in use."""
    found: dict[str, tuple[Any, Any, Any]] = {
        "python": (random.getstate, random.setstate, random.seed),
        "numpy": (np.random.get_state, np.random.set_state, np.random.seed),
    }
    if torch := sys.modules.get("torch"):
        devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for number, rng in enumerate((torch.default_generator, *devices)):
            found[f"torch {number}"] = rng.get_state, rng.set_state, rng.manual_seed
    return found
