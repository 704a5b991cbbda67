"""`allweather evaluate`."""

import sys
from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.cli.output import print_table
from allweather.envs.external.options import EnvOptions
from allweather.evaluation.verdict import columns, sweep_table, table
from allweather.workflows.evaluate import Evaluation, evaluate


def run(argv: Sequence[str]) -> int:
    types = {"task": str, "policy": str, "adapter": str | None}
    result = evaluate(**parse(evaluate, argv, types, env_options=EnvOptions))
    show(result)
    for failure in result.failures:
        print(f"Failed: {failure}", file=sys.stderr)
    return 1 if result.failures else 0


def show(result: Evaluation) -> None:
    print_table(columns(result.scores), table(result.scores), numbers_from=3)
    if result.sweeps:
        print_table(*sweep_table(result.sweeps), numbers_from=2)
    print(*result.verdict, f"Report: {result.report}", sep="\n")
