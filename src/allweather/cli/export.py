"""`allweather export`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.workflows.export import export


def run(argv: Sequence[str]) -> None:
    export(**parse(export, argv, positional={"adapter": "ADAPTER", "out": "OUT.onnx"}))
