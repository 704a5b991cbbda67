"""`allweather harden`."""

from collections.abc import Sequence

from allweather.adapter.recipe import PRESETS
from allweather.adapter.runtime import FILE_NAME
from allweather.cli.evaluate import show
from allweather.cli.flags import parse
from allweather.workflows.harden import harden


def run(argv: Sequence[str]) -> None:
    result = harden(**parse(harden, argv, {"policy": str}, PRESETS))
    show(result)
    print(f"Adapter: {result.report.with_name(FILE_NAME)}")
