"""`allweather probe`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.cli.output import print_table
from allweather.envs.external.options import EnvOptions
from allweather.reporting.probe_page import table
from allweather.workflows.probe import probe


def run(argv: Sequence[str]) -> None:
    types = {"task": str | None, "adapter": str | None}
    scores = probe(**parse(probe, argv, types, positional={"run": "RUN"}, env_options=EnvOptions))
    if scores["chance"]:
        heading, *rows = table(scores)
        print_table(heading, rows, numbers_from=1)
