"""`allweather fit`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.cli.score import show
from allweather.fitting.recipe import PRESETS
from allweather.reporting.footage_page import FootageScores
from allweather.workflows.fit import fit


def run(argv: Sequence[str]) -> None:
    options = parse(fit, argv, {"data": tuple[str, ...] | None}, PRESETS)
    adapter = fit(**options)
    if options["videos"] is not None:
        show(FootageScores.read(adapter.parent))
