"""`allweather probe`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.envs.own import EnvOptions
from allweather.evaluation.probe_report import table
from allweather.workflows.probe import probe


def run(argv: Sequence[str]) -> None:
    types = {"task": str | None, "adapter": str | None}
    scores = probe(**parse(probe, argv, types, positional={"run": "RUN"}, env_options=EnvOptions))
    for name, *cells in table(scores) if scores["chance"] else []:
        print(f"{name:<16}" + "".join(f"{cell:>17}" for cell in cells))
