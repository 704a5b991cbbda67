"""An evaluation's folder: what is asked of it, and running what it lacks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allweather.core import files
from allweather.core.progress import progress
from allweather.corruptions.suites import get_suite
from allweather.evaluation.clips import Filming
from allweather.evaluation.film import watching
from allweather.evaluation.latency import measure_latency, measure_steps
from allweather.evaluation.protocol import FORMAT, Condition, Protocol, row_key
from allweather.evaluation.reuse import check_unchanged, kept_rows, mark_finished
from allweather.evaluation.statistics import Metric
from allweather.evaluation.steps import (
    MAX_EPISODES,
    STEPS,
    record_faults,
    remove_other_steps,
    write_steps,
)

EPISODES, SUMMARY, FILMS = "episodes.jsonl", "report.json", "films"
FILES = EPISODES, SUMMARY, FILMS, STEPS


@dataclass(frozen=True)
class Design:
    """What is asked of an evaluation.

    Attributes:
        conditions: All that are run: first the `tabled` ones, then the severities and the baseline.
        tabled: How many of them the table of scores shows.
        severities: By operator, the suites of its severity sweep, each with its severity.
        video: Whether clips move, or are stills.
        suites: Those that were asked for, which the gate judges.
        fail_under: The gate's threshold, if there is a gate.
        from_baseline: Whether the scores' shares count from the random policy's, if it was run.
            The gate's always do.
        time_steps: Whether the policy is timed too.
    """

    conditions: Sequence[Condition]
    tabled: int
    severities: Mapping[str, Mapping[str, float]]
    episodes: int
    metric: Metric
    video: bool
    suites: Sequence[str] = ()
    fail_under: float | None = None
    from_baseline: bool = True
    time_steps: bool = False


class Runs:
    """Fills a folder with the rows of a design, and with films of those that the page shows."""

    def __init__(self, folder: Path, protocol: Protocol, design: Design) -> None:
        self._folder = folder
        self._protocol = protocol
        self._design = design
        self._batch = protocol.findings.batch
        kept = kept_rows(folder / EPISODES, protocol, design.conditions)
        self._rows = {row_key(row): row for row in kept}
        suites = list(dict.fromkeys(c.suite for c in design.conditions))  # clean first
        shown = list(dict.fromkeys(c.suite for c in design.conditions[: design.tabled]))
        self._filming = Filming(
            folder / FILMS,
            protocol,
            self._rows,
            shown,
            suites,
            design.episodes,
            design.metric,
            design.video,
        )
        self._mixes = {suite: parts for suite in shown if (parts := single_faults(suite))}
        remove_other_steps(folder, kept)

    def complete(self, about: Mapping[str, Any]) -> None:
        """Runs the missing episodes, and writes `report.json` with `about` in it."""
        protocol, design = self._protocol, self._design
        last_suite = design.conditions[design.tabled - 1].suite
        latency = protocol.adapter and vars(measure_latency(protocol, last_suite))
        jobs, counted = list(self._missing()), 0
        max_steps = protocol.task.max_steps(protocol.config)
        with progress("Evaluating", max_steps * sum(len(numbers) for _, numbers in jobs)) as bar:
            for condition, numbers in jobs:
                label = condition.suite + (" with the adapter" if condition.adapted else "")
                bar.update(counted, "a random policy" if condition.baseline else label)
                self._run(condition, numbers, bar.advance)
                counted += max_steps * len(numbers)
        first = self._rows[design.conditions[0], 0]
        check_unchanged(self._folder / EPISODES, protocol, first, design.episodes)
        found = {"latency": latency, "mixes": self._mixes, "clips": self._filming.clips()}
        if design.time_steps:
            hardware = {"hardware": about["hardware"]}
            found["step_times"] = measure_steps(protocol, last_suite) | hardware
        summary = {"format": FORMAT, "design": vars(design), **about, **found}
        files.write_json(self._folder / SUMMARY, summary)
        mark_finished(self._folder / EPISODES)

    def _missing(self) -> Iterator[tuple[Condition, list[int]]]:
        """Yields batches. Conditions alternate, so that a stopped run has pairs."""
        design = self._design
        for first in range(0, design.episodes, self._batch):
            numbers = range(first, min(first + self._batch, design.episodes))
            for condition in design.conditions:
                if missing := [i for i in numbers if (condition, i) not in self._rows]:
                    yield condition, missing

    def _run(
        self, condition: Condition, numbers: list[int], on_step: Callable[[int], None]
    ) -> None:
        protocol = self._protocol
        options = watching(protocol, self._filming.start(condition, numbers))
        is_logged = condition.suite in self._mixes or condition == protocol.condition("clean")
        record = record_faults if is_logged else None
        for episode in protocol.run(condition, numbers, record=record, on_step=on_step, **options):
            key = condition, numbers[episode.index]
            self._rows[key] = row = protocol.row(*key, episode)
            if is_logged and key[1] < MAX_EPISODES:
                write_steps(self._folder, row, episode)
            files.append_row(self._folder / EPISODES, row)
            self._filming.finish(key, episode)


def single_faults(name: str) -> list[str]:
    """Names the suites that run each fault of a suite alone, if it has several that take turns.

    >>> single_faults("video-hard+vdcs")[:2], single_faults("rain+haze")
    (['video-hard+rain', 'video-hard+snow'], [])
    """
    suite = get_suite(name)
    scene = f"{suite.scene.name}+" if suite.scene else ""
    modes = [mode for chain in suite.chains if len(chain.modes) > 1 for mode in chain.modes]
    names = [
        operator.name if severity == operator.base else f"{operator.name}@{severity:g}"
        for operator, severity in modes
        if operator.name != "clean"
    ]
    return [scene + fault for fault in dict.fromkeys(names)]
