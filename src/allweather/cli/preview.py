"""`allweather preview`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.envs.external.options import EnvOptions
from allweather.workflows.preview import preview


def run(argv: Sequence[str]) -> None:
    types = {"task": str, "policy": str, "adapter": str | None}
    preview(**parse(preview, argv, types, env_options=EnvOptions))
