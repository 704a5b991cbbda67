"""`allweather score`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.cli.output import print_table
from allweather.reporting.footage_page import COLUMNS, FootageScores, table
from allweather.workflows.score import score


def run(argv: Sequence[str]) -> None:
    show(score(**parse(score, argv, {"adapter": str}, positional={"videos": "IN"})))


def show(result: FootageScores) -> None:
    print_table(COLUMNS, table(result.rows), numbers_from=1)
    print(*result.verdict, f"Report: {result.report}", sep="\n")
