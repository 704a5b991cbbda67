"""`allweather fit`."""

from collections.abc import Sequence

from allweather.adapter.fit import fit
from allweather.adapter.recipe import PRESETS
from allweather.cli.flags import parse


def run(argv: Sequence[str]) -> None:
    fit(**parse(fit, argv, {"data": tuple[str, ...]}, PRESETS))
