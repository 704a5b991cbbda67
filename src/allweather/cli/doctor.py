"""`allweather doctor`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.workflows.doctor import doctor


def run(argv: Sequence[str]) -> None:
    for name, finding in doctor(**parse(doctor, argv)):
        print(f"{name:<10}{finding}", flush=True)
