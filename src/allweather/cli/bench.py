"""`allweather bench`."""

from collections.abc import Sequence

from allweather.cli.flags import parse
from allweather.cli.output import print_table
from allweather.workflows.bench.run import bench


def run(argv: Sequence[str]) -> None:
    timings, notes = bench(**parse(bench, argv))
    rows = []
    for name, ms, baseline, baseline_ms, note in timings:
        versus = (f"{baseline_ms:.2f}", f"{baseline_ms / ms:.1f}×") if baseline_ms else ("", "")
        rows.append((name, note, baseline, f"{ms:.2f}", *versus))
    print_table(("Part", "", "Baseline", "ms", "Baseline ms", "Faster"), rows, numbers_from=3)
    print(*notes, sep="\n")
