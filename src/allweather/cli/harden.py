"""`allweather harden`."""

from collections.abc import Sequence

from allweather.adapter.runtime import FILE_NAME
from allweather.cli.evaluate import show
from allweather.cli.flags import parse
from allweather.envs.external.options import EnvOptions
from allweather.fitting.recipe import PRESETS
from allweather.workflows.harden import harden


def run(argv: Sequence[str]) -> None:
    types = {"task": str, "policy": str}
    result = harden(**parse(harden, argv, types, PRESETS, env_options=EnvOptions))
    show(result)
    print(f"Adapter: {result.report.with_name(FILE_NAME)}")
