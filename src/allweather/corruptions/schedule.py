"""The Markov schedule: which operator is active at each step, and how strongly."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from allweather.core.errors import InputError, check_range
from allweather.corruptions.operators import Operator

SEVERITY_STEP = 0.02
STAY = 0.8

Matrix = tuple[tuple[float, ...], ...]


class Mode(NamedTuple):
    """An operator and a severity."""

    operator: Operator
    severity: float

    @property
    def corruption(self) -> str:
        """The operator's name."""
        return self.operator.name


@dataclass(frozen=True)
class Chain:
    """A Markov chain over modes.

    Attributes:
        modes: The operators, each with its base severity.
        transitions: Row i holds the chances of each mode at the next step, after mode i.
        band: The bounds of every mode's severity. The default is within 10% of its base.
        round_robin: Whether consecutive episodes start in consecutive modes, not in random ones.
    """

    modes: tuple[Mode, ...]
    transitions: Matrix
    band: tuple[float, float] | None = None
    round_robin: bool = False

    @property
    def mean_stay(self) -> float:
        """The steps that a mode lasts, at the mean chance of leaving. If none ends, VDCS's 5."""
        leave = 1 - float(np.mean(np.diagonal(self.transitions)))
        return 1 / (leave or 1 - STAY)


def even_transitions(count: int, stay: float) -> Matrix:
    """Each of `count` modes stays with the chance `stay`, and the others share the rest."""
    stay = check_range("stay", stay, 0, 1) if count > 1 else 1.0
    move = (1 - stay) / max(count - 1, 1)
    return tuple(tuple(stay if i == j else move for j in range(count)) for i in range(count))


def check_transitions(rows: Any, names: Sequence[str]) -> Matrix:
    """Returns a transition matrix over the named modes, or says which of its rows is wrong."""
    count = len(names)
    rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
    if not isinstance(rows, list | tuple) or len(rows) != count:
        raise InputError(f"The transition matrix needs {count} rows, one for each mode.")
    for number, (name, row) in enumerate(zip(names, rows, strict=True), start=1):
        which = f"Row {number} of the transition matrix (from {name})"
        if not isinstance(row, list | tuple | np.ndarray) or len(row) != count:
            raise InputError(f"{which} needs {count} numbers, one for each mode; got {row!r}.")
        if not all(isinstance(p, numbers.Real) and 0 <= float(p) <= 1 for p in row):
            raise InputError(f"{which} must hold probabilities in [0, 1]; got {row!r}.")
        if abs(sum(row) - 1) > 1e-6:
            raise InputError(f"{which} sums to {sum(row):.7g}. Each row must sum to 1.")
    return tuple(tuple(float(p) / math.fsum(row) for p in row) for row in rows)


class Walk:
    """One episode's path through a chain.

    Attributes:
        entered: Whether the last step began a new stay in a mode.
    """

    def __init__(self, chain: Chain, rng: np.random.Generator, episode: int = 0) -> None:
        self.chain = chain
        self.rng = rng
        count = len(chain.modes)
        self._index = episode % count if chain.round_robin else int(rng.integers(count))
        self._severity: float | None = None
        self.entered = False

    def step(self, pace: float = 1.0) -> Mode:
        """Returns the next frame's mode. A frame that lasts `pace` steps moves that much on."""
        row = self.chain.transitions[self._index]
        if self._severity is not None and self.rng.random() < (1 - row[self._index]) * pace:
            others = np.array(row)
            others[self._index] = 0
            self._index = int(self.rng.choice(len(row), p=others / others.sum()))
            self._severity = None
        mode = self.chain.modes[self._index]
        low, high = self.chain.band or (0.9 * mode.severity, min(1.1 * mode.severity, 1.0))
        self.entered = self._severity is None
        if self._severity is None:
            self._severity = self.rng.uniform(low, high)
        else:
            drift = self.rng.normal(0, SEVERITY_STEP * math.sqrt(pace))
            self._severity = min(max(self._severity + drift, low), high)
        return Mode(mode.operator, self._severity)
