"""`allweather restore`."""

from collections.abc import Sequence

from allweather.cli.corrupt import show
from allweather.cli.flags import parse
from allweather.workflows.restore import restore


def run(argv: Sequence[str]) -> None:
    positional = {"source": "IN", "out": "OUT"}
    show(restore(**parse(restore, argv, {"adapter": str}, positional=positional)))
