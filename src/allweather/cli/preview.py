"""`allweather preview`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.workflows.preview import preview


def run(argv: Sequence[str]) -> None:
    preview(**parse(preview, argv, {"policy": str, "adapter": str | None}))
