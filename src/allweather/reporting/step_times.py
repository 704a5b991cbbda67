"""The table of how long a step takes, from evaluations that were run with `time_steps`."""

from collections.abc import Sequence

from allweather.core import files
from allweather.core.errors import InputError
from allweather.evaluation.results import SUMMARY
from allweather.reporting.comparison.episodes import Episode, one_line
from allweather.reporting.tables import Section, Table, grouped

PARTS = ("policy", "adapter", "total")


def step_time_sections(episodes: Sequence[Episode]) -> list[Section]:
    """Returns one section, or none if no evaluation was timed."""
    rows = []
    for path, members in grouped((e for e in episodes if not e.baseline), lambda e: e.path).items():
        summary = path.with_name(SUMMARY)
        if not (times := summary.is_file() and files.read_json(summary).get("step_times")):
            continue
        last = max(members, key=lambda e: e.adapter)
        try:
            cells = ["{:.2f} ± {:.2f}".format(*times[part]) for part in PARTS]
            names = [last.task, last.method, last.adapter or "none", one_line(times["hardware"])]
        except (IndexError, KeyError, TypeError, ValueError):
            raise InputError(f"The step times in {summary} are damaged. Leave it out.") from None
        rows.append([*names, *cells])
    heads = ["Task", "Method", "Adapter", "Hardware", *(part.capitalize() for part in PARTS)]
    caption = "Mean ± standard deviation over the steps of one episode that runs alone."
    table = Table.of(heads, sorted(rows), 4, "Milliseconds for an agent step", caption)
    return [Section("Latency", [], [table])] if rows else []
