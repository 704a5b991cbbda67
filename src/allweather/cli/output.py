"""Printing the commands' results. Imports are local, so that `allweather --help` loads nothing."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from allweather.core.errors import AllweatherError
from allweather.reporting.tables import Table

if TYPE_CHECKING:
    from rich.console import Console

    from allweather.evaluation.outcome import Evaluation
    from allweather.reporting.footage_page import FootageScores
    from allweather.workflows.bench.timing import Timing
    from allweather.workflows.map_files import Outcome
    from allweather.workflows.sweep.jobs import Job

FAILURES_NAMED = 10
_DECISION_STYLES = {
    "deploy": "bold green",
    "do not deploy": "bold red",
    "undecided": "bold yellow",
    None: "bold",
}


def show_evaluation(result: Evaluation) -> int:
    """Prints the decision, the findings and the tables. Returns 1 if a check failed."""
    from allweather.evaluation.latency import Latency
    from allweather.reporting.evaluation_faults import rank_suites, rank_sweeps, rank_within_suites
    from allweather.reporting.evaluation_page import describe_latency, folded, scores_table

    headline, *findings = result.verdict
    _console().print(headline, style=_DECISION_STYLES[result.decision], soft_wrap=True)
    for finding in findings:
        print(finding)
    table = scores_table(result.scores)
    if _console().width < table.width:
        table = folded(table)
    print_table(table, notes=True)
    if (suites := rank_suites(result)) and suites.finding:
        print(f"From worst to best, by mean alone: {', '.join(suites.order)}.")
    if result.sweeps:
        print_table(rank_sweeps(result.sweeps))
    for ranking in rank_within_suites(result):
        print(ranking.finding)
        if ranking.table:
            print(f"{ranking.table.title}:")
            print_table(ranking.table, notes=True)
            print(ranking.table.caption)
        print(f"To score each fault alone: {ranking.command}")
    if latency := result.about["latency"]:
        print(describe_latency(Latency(**latency)))
    print(f"Report: {result.report}", flush=True)
    for failure in result.failures:
        print(f"Failed: {failure}", file=sys.stderr)
    if result.design.fail_under is not None and not result.failures:
        print(f"Passed: --fail-under {result.design.fail_under:g}")
    return 1 if result.failures else 0


def show_hardened(result: Evaluation) -> int:
    """Offers the adapter only as far as the decision does. Returns 1 if it does harm."""
    from allweather.adapter.runtime import FILE_NAME

    status, adapter = show_evaluation(result), result.report.with_name(FILE_NAME)
    if result.decision == "do not deploy":
        advice = f"Do not deploy the adapter. It is kept for inspection only, as {adapter}"
        _console().print(advice, style=_DECISION_STYLES[result.decision], soft_wrap=True)
        return 1
    print(f"Adapter{'' if result.decision == 'deploy' else ', not shown to help'}: {adapter}")
    return status


def show_fit(adapter: Path) -> None:
    """Prints the scores of a fit on footage. One on episode files has none."""
    from allweather.evaluation.footage import SCORES
    from allweather.reporting.footage_page import FootageScores

    if adapter.with_name(SCORES).exists():
        show_footage_scores(FootageScores.read(adapter.parent))


def show_footage_scores(result: FootageScores) -> None:
    print_table(result.table())
    print(*result.verdict, f"Report: {result.report}", sep="\n")


def show_probe(scores: Mapping[str, Any]) -> None:
    from allweather.reporting.probes import table

    if scores["chance"]:
        print_table(table(scores))


def show_files(outcome: Outcome) -> None:
    """Prints what was done, and raises if any file failed."""
    from allweather.workflows.file_plan import record_path
    from allweather.workflows.map_dataset import RECORD

    frames = _count(outcome.frames, "frame")
    if len(outcome.written) == 1:
        (path,) = outcome.written
        print(
            f"Saved {path} ({frames}) and {path / RECORD if path.is_dir() else record_path(path)}."
        )
    elif outcome.written:
        print(f"Saved {len(outcome.written)} files ({frames}), each with a .jsonl record.")
    if outcome.kept:
        print(f"Kept {_count(len(outcome.kept), 'file')} from an earlier run.")
    if failed := list(map(str, outcome.failed)):
        names = ", ".join(failed[:FAILURES_NAMED])
        more = ", ..." if len(failed) > FAILURES_NAMED else ""
        raise AllweatherError(f"{_count(len(failed), 'file')} failed, as told above: {names}{more}")


def show_jobs(jobs: Sequence[Job]) -> int:
    """Prints an unbroken line for each job, which can be searched. Returns 1 if any failed."""
    rows = [["Status", "Command", "Job", "Method", "Adapter", "Needs"]]
    for job in jobs:
        stages = Counter(need.stage for need in job.needs)
        needs = ", ".join(stage if n == 1 else f"{stage} ({n})" for stage, n in stages.items())
        rows.append([job.status, job.command, job.id, job.method or "", job.adapter or "", needs])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    counts = Counter(job.status for job in jobs)
    print(f"{', '.join(f'{n} {status}' for status, n in counts.items())}, in {jobs[0].out}.")
    for job in jobs:
        if job.status == "failed":
            print(f"Failed: {job.id}: {job.error}", file=sys.stderr)
            if job.log:
                print(f"  Its log is {job.log}", file=sys.stderr)
    return 1 if counts["failed"] else 0


def show_findings(findings: Iterable[tuple[str, str]]) -> None:
    for name, finding in findings:
        print(f"{name:<10}{finding}", flush=True)


def show_timings(result: tuple[Sequence[Timing], Sequence[str]]) -> None:
    timings, notes = result
    rows = []
    for name, ms, baseline, baseline_ms, note in timings:
        versus = (f"{baseline_ms:.2f}", f"{baseline_ms / ms:.1f}×") if baseline_ms else ("", "")
        rows.append((name, note, baseline, f"{ms:.2f}", *versus))
    print_table(Table.of(("Part", "", "Baseline", "ms", "Baseline ms", "Faster"), rows, labels=3))
    print(*notes, sep="\n")


def print_table(table: Table, notes: bool = False) -> None:
    """Prints a table, with or without its cells' notes."""
    import rich.box
    import rich.table

    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in table.heads[: table.labels]:
        grid.add_column(name, overflow="fold")
    for name in table.heads[table.labels :]:
        grid.add_column(name, justify="right", overflow="fold")
    for row in table.rows:
        grid.add_row(*(f"{c.text}\n{c.note}" if notes and c.note else c.text for c in row))
    _console().print(grid)


def _console() -> Console:
    """Prints text as text, never as markup."""
    import rich.console

    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    return console


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
