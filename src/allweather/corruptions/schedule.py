"""The Markov schedule of VDCS: which operator is active at each step, and how strongly."""

from collections.abc import Iterator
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

    def walk(self, rng: np.random.Generator) -> Iterator[Mode]:
        """Yields the mode of each step, for ever. Severity drifts within 10% of its base."""
        count = len(self.modes)
        index = int(rng.integers(count))
        while True:
            name, base = self.modes[index]
            low, high = 0.9 * base, min(1.1 * base, 1.0)
            severity = rng.uniform(low, high)
            yield Mode(name, severity)
            while count == 1 or rng.random() < self.stay:
                severity = min(max(severity + rng.normal(0, SEVERITY_STEP), low), high)
                yield Mode(name, severity)
            index = (index + int(rng.integers(1, count))) % count
