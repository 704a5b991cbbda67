"""`allweather sweep FILE.toml`."""

import sys
from collections import Counter
from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.workflows.sweep.jobs import Job
from allweather.workflows.sweep.run import sweep


def run(argv: Sequence[str]) -> int:
    jobs = sweep(**parse(sweep, argv, positional={"file": "FILE"}))
    _list(jobs)
    counts = Counter(job.status for job in jobs)
    print(f"{', '.join(f'{n} {status}' for status, n in counts.items())}, in {jobs[0].out}.")
    for job in jobs:
        if job.status == "failed":
            print(f"Failed: {job.id}: {job.error}", file=sys.stderr)
            if job.log:
                print(f"  Its log is {job.log}", file=sys.stderr)
    return 1 if counts["failed"] else 0


def _list(jobs: Sequence[Job]) -> None:
    """Prints one unbroken line for each job, so that a folder's name can be searched and copied."""
    rows = [["Status", "Command", "Job", "Method", "Adapter", "Needs"]]
    rows += [[j.status, j.command, j.id, j.method or "", j.adapter or "", _needs(j)] for j in jobs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _needs(job: Job) -> str:
    counts = Counter(need.stage for need in job.needs)
    return ", ".join(stage if n == 1 else f"{stage} ({n})" for stage, n in counts.items())
