"""An evaluation's folder: what is asked of it, and running what it lacks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allweather.core import files
from allweather.core.progress import progress
from allweather.corruptions.suites import get_suite
from allweather.evaluation.clips import Filming, Key, Recorders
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
from allweather.rollout.cores import Cores, open_cores
from allweather.rollout.runner import Episode

EPISODES, SUMMARY, FILMS = "episodes.jsonl", "report.json", "films"
FILES = EPISODES, SUMMARY, FILMS, STEPS
LANES = 4  # two suites, each without and with the adapter

Job = tuple[Condition, list[int]]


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

    def complete(self, about: Mapping[str, Any], workers: int | None, on_cpu: bool) -> None:
        """Runs the missing episodes, and writes `report.json` with `about` in it."""
        protocol, design = self._protocol, self._design
        last_suite = design.conditions[design.tabled - 1].suite
        latency = protocol.adapter and vars(measure_latency(protocol, last_suite))
        # A GPU has its answer before the workers have stepped, so batches need not overlap there.
        self._run(list(self._missing()), workers, LANES if on_cpu and protocol.may_overlap else 1)
        first = self._rows[design.conditions[0], 0]
        check_unchanged(self._folder / EPISODES, protocol, first, design.episodes)
        found = {"latency": latency, "mixes": self._mixes, "clips": self._filming.clips()}
        if design.time_steps:
            hardware = {"hardware": about["hardware"]}
            found["step_times"] = measure_steps(protocol, last_suite) | hardware
        summary = {"format": FORMAT, "design": vars(design), **about, **found}
        files.write_json(self._folder / SUMMARY, summary)
        mark_finished(self._folder / EPISODES)

    def _missing(self) -> Iterator[Job]:
        """Yields batches. Conditions alternate, so that a stopped run has pairs."""
        design = self._design
        for first in range(0, design.episodes, self._batch):
            numbers = range(first, min(first + self._batch, design.episodes))
            for condition in design.conditions:
                if missing := [i for i in numbers if (condition, i) not in self._rows]:
                    yield condition, missing

    def _run(self, jobs: Sequence[Job], workers: int | None, lanes: int) -> None:
        protocol, conditions = self._protocol, self._design.conditions
        max_steps = protocol.task.max_steps(protocol.config)
        steps = max_steps * sum(len(numbers) for _, numbers in jobs)
        configs = [protocol.env_config(c) for c in conditions if not c.baseline]
        batch, lanes = min(self._batch, self._design.episodes), min(lanes, len(jobs))
        with (
            open_cores(protocol.task, configs, workers, batch, lanes, steps) as cores,
            progress("Evaluating", steps) as bar,
        ):
            batches = cores.overlap(self._play(*job, cores, bar.advance) for job in jobs)
            for (condition, numbers), episodes in zip(jobs, batches, strict=True):
                label = condition.suite + (" with the adapter" if condition.adapted else "")
                bar.advance(0, "a random policy" if condition.baseline else label)
                self._filming.turn_to(condition, numbers)
                for episode, recorders in episodes:
                    self._keep((condition, numbers[episode.index]), episode, recorders)
                    bar.advance(max_steps - episode.length)
                self._filming.save_worst(condition, numbers)

    def _play(
        self, condition: Condition, numbers: list[int], cores: Cores, on_step: Callable[[int], None]
    ) -> Iterator[tuple[Episode, Recorders]]:
        recorders = self._filming.recorders(condition, numbers)
        options = watching(self._protocol, list(filter(None, recorders)))
        options |= {"record": record_faults if self._is_logged(condition) else None}
        for episode in self._protocol.run(
            condition, numbers, cores=cores, on_step=on_step, **options
        ):
            yield episode, recorders

    def _keep(self, key: Key, episode: Episode, recorders: Recorders) -> None:
        self._rows[key] = row = self._protocol.row(*key, episode)
        if self._is_logged(key[0]) and key[1] < MAX_EPISODES:
            write_steps(self._folder, row, episode)
        files.append_row(self._folder / EPISODES, row)
        self._filming.finish(key, episode, recorders)

    def _is_logged(self, condition: Condition) -> bool:
        return condition.suite in self._mixes or condition == self._protocol.condition("clean")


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
