"""`allweather evaluate`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.cli.output import print_table
from allweather.evaluation.evaluate import Evaluation, evaluate
from allweather.evaluation.verdict import COLUMNS, sweep_table, table


def run(argv: Sequence[str]) -> None:
    show(evaluate(**parse(evaluate, argv, {"policy": str, "adapter": str | None})))


def show(result: Evaluation) -> None:
    print_table(COLUMNS, table(result.scores), numbers_from=3)
    if result.sweeps:
        print_table(*sweep_table(result.sweeps), numbers_from=2)
    print(*result.verdict, f"Report: {result.report}", sep="\n")
