"""`allweather collect`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.workflows.collect import collect


def run(argv: Sequence[str]) -> None:
    collect(**parse(collect, argv, {"policy": str}))
