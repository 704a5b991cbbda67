"""`allweather imagine`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.envs.external.options import EnvOptions
from allweather.workflows.imagine import imagine


def run(argv: Sequence[str]) -> None:
    types = {"task": str | None, "adapter": str | None}
    imagine(**parse(imagine, argv, types, positional={"run": "RUN"}, env_options=EnvOptions))
