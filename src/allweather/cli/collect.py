"""`allweather collect`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.envs.external.options import EnvOptions
from allweather.workflows.collect import collect


def run(argv: Sequence[str]) -> None:
    collect(**parse(collect, argv, {"task": str, "policy": str}, env_options=EnvOptions))
