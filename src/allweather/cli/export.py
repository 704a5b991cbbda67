"""`allweather export`."""

from collections.abc import Sequence

from allweather.adapter.export import export
from allweather.cli.flags import parse


def run(argv: Sequence[str]) -> None:
    export(**parse(export, argv, positional={"adapter": "ADAPTER", "out": "OUT.onnx"}))
