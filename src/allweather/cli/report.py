"""`allweather report`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.workflows.report import report


def run(argv: Sequence[str]) -> None:
    report(**parse(report, argv, {"runs": tuple[str, ...]}, positional={"runs": "DIR..."}))
