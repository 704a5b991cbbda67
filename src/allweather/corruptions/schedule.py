"""The Markov schedule of VDCS: which operator is active at each step, and how strongly."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SEVERITY_STEP = 0.02


class Mode(NamedTuple):
    """An operator's name and a severity."""

    corruption: str
    severity: float


@dataclass(frozen=True)
class Chain:
    """A Markov chain over modes.

    Attributes:
        modes: The operators, each with its base severity.
        stay: The chance of keeping the mode for another step. The others share the rest.
    """

    modes: tuple[Mode, ...]
    stay: float


class Walk:
    """An endless iterator over the mode of each step. Severity drifts within 10% of its base."""

    def __init__(self, chain: Chain, rng: np.random.Generator) -> None:
        self._chain, self._rng = chain, rng
        self._index = int(rng.integers(len(chain.modes)))
        self._severity: float | None = None

    def __iter__(self) -> "Walk":
        return self

    def __next__(self) -> Mode:
        rng, count = self._rng, len(self._chain.modes)
        if self._severity is not None and count > 1 and rng.random() >= self._chain.stay:
            self._index = (self._index + int(rng.integers(1, count))) % count
            self._severity = None
        name, base = self._chain.modes[self._index]
        low, high = 0.9 * base, min(1.1 * base, 1.0)
        if self._severity is None:
            self._severity = rng.uniform(low, high)
        else:
            self._severity = min(max(self._severity + rng.normal(0, SEVERITY_STEP), low), high)
        return Mode(name, self._severity)
