"""The named suites."""

import hashlib
import json
from dataclasses import dataclass

from allweather.core.errors import InputError, check_range, unknown
from allweather.corruptions.operators import OPERATORS
from allweather.corruptions.schedule import Chain, Mode

VDCS = ("rain", "snow", "haze", "motion_blur", "gaussian_noise", "low_light", "jpeg")


@dataclass(frozen=True)
class Suite:
    """A repeatable way to corrupt an episode.

    Attributes:
        name: What users call it.
        chains: Its schedules, whose operators apply one after the other.
        version: Raised by any change to the frames that a seed gives.
    """

    name: str
    chains: tuple[Chain, ...]
    version: int = 1

    def hash(self, fixed_pixels: bool = False) -> str:
        """12 hex digits of the definition. Results with unlike hashes do not compare."""
        definition = [
            self.version,
            fixed_pixels,
            [[chain.modes, chain.stay] for chain in self.chains],
        ]
        return hashlib.sha256(json.dumps(definition).encode()).hexdigest()[:12]


SUITES = {
    "clean": Suite("clean", ()),
    "vdcs": Suite("vdcs", (Chain(tuple(Mode(n, OPERATORS[n].base) for n in VDCS), stay=0.8),)),
}


def get_suite(name: str) -> Suite:
    """Returns a named suite, or one operator held all episode, as "rain" or "rain@0.9"."""
    if not isinstance(name, str):
        raise InputError(f"A suite is given by its name, such as 'vdcs'; got {name!r}.")
    if name in SUITES:
        return SUITES[name]
    operator, at, text = name.partition("@")
    if operator in SUITES:
        raise InputError(f"Only one operator takes a severity, as in rain@0.9; got {name!r}.")
    if operator not in OPERATORS:
        raise unknown("suite", operator, [*SUITES, *OPERATORS])
    try:
        base = float(text) if at else OPERATORS[operator].base
    except ValueError:
        raise InputError(f"The severity in {name!r} must be a number in [0, 1].") from None
    mode = Mode(operator, check_range(f"The severity in {name!r}", base, 0, 1))
    return Suite(name, (Chain((mode,), stay=1.0),))
