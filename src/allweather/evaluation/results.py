"""An evaluation's folder: what is asked of it, and running what it lacks."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allweather.core import files
from allweather.core.progress import progress
from allweather.evaluation.film import WIDTH, Film, Recorder, compared, shoot
from allweather.evaluation.protocol import FORMAT, Condition, Protocol, row_key
from allweather.evaluation.reuse import kept_rows
from allweather.evaluation.statistics import Metric

FILES = EPISODES, SUMMARY, FILMS = "episodes.jsonl", "report.json", "films"
CLIP_STEPS = 160
MAX_CLIPS = 8
# Any episode of a severity sweep may be the worst, so whole batches are filmed, up to this size.
MAX_FILM_PIXELS = 40_000_000

Clip = dict[str, Any]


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


class Runs:
    """Fills a folder with the rows of a design, and with films of those that the page shows."""

    def __init__(self, folder: Path, protocol: Protocol, design: Design) -> None:
        self._folder = folder
        self._protocol = protocol
        self._design = design
        self._batch = protocol.findings.batch
        kept = kept_rows(folder / EPISODES, protocol, design.conditions)
        self._rows = {row_key(row): row for row in kept}
        if not kept:
            self._remove_films(keep=())
        self._swept = {suite for steps in design.severities.values() for suite in steps}
        height, width = protocol.task.cameras[0].layout.size
        scale = min(WIDTH / width, 1)
        self._size = max(round(scale * height), 1), round(scale * width)
        self._steps = protocol.task.max_steps(protocol.config)
        self._worst_steps = min(self._steps, MAX_FILM_PIXELS // math.prod(self._size))
        suites = dict.fromkeys(c.suite for c in design.conditions[: design.tabled])  # clean first
        self._filmed = list(suites)[1 : 1 + MAX_CLIPS] or ["clean"]
        self._held: dict[tuple[Condition, int], Film] = {}

    def complete(self, about: Mapping[str, Any]) -> None:
        """Runs the missing episodes, and writes `report.json` with `about` in it."""
        jobs, counted = list(self._missing()), 0
        with progress("Evaluating", self._steps * sum(len(numbers) for _, numbers in jobs)) as bar:
            for condition, numbers in jobs:
                label = condition.suite + (" with the adapter" if condition.adapted else "")
                bar.update(counted, "a random policy" if condition.baseline else label)
                self._run(condition, numbers, bar.advance)
                counted += self._steps * len(numbers)
        clips = self._save_clips(shoot_missing=True)
        self._remove_films(keep={name for clip in clips for name in clip["films"].values()})
        summary = {"format": FORMAT, "design": vars(self._design), **about, "clips": clips}
        files.write_json(self._folder / SUMMARY, summary)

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
        protocol, clean = self._protocol, self._protocol.condition("clean")
        steps, length = {}, CLIP_STEPS
        if self._swept and (condition == clean or condition.suite in self._swept):
            length = max(length, self._worst_steps)
            if len(numbers) * self._worst_steps * math.prod(self._size) <= MAX_FILM_PIXELS:
                steps = dict.fromkeys(range(len(numbers)), length)
        is_shown = any(condition in compared(protocol, suite).values() for suite in self._filmed)
        if is_shown and numbers[0] == 0:
            steps[0] = length
        # The worst episode is shown beside the clean run and the bare one, which come just before.
        beside = {clean, protocol.condition(condition.suite)}
        self._held = {
            k: film for k, film in self._held.items() if k[0] in beside and k[1] in numbers
        }
        recorder = Recorder(protocol, condition, steps, self._size)
        watch = recorder if steps else None
        for episode in protocol.run(condition, numbers, watch, on_step=on_step):
            key = condition, numbers[episode.index]
            self._rows[key] = protocol.row(*key, episode)
            files.append_row(self._folder / EPISODES, self._rows[key])
            if episode.index in steps:
                self._held[key] = recorder.film(episode)
        if steps:
            self._save_clips(shoot_missing=False)

    def _save_clips(self, shoot_missing: bool) -> list[Clip]:
        """Saves the first episode of each suite, and the worst so far of the severity sweeps."""
        design, adapted = self._design, self._protocol.adapter is not None
        clips = [self._save_clip(suite, 0, CLIP_STEPS, shoot_missing) for suite in self._filmed]
        candidates = [
            (float(row.get(design.metric) or 0), condition.suite, number)
            for (condition, number), row in self._rows.items()
            if condition.suite in self._swept
            and condition.adapted == adapted
            and number < design.episodes
        ]
        if candidates:
            score, suite, number = min(candidates)
            clip = self._save_clip(suite, number, self._worst_steps, shoot_missing)
            clips.append(clip | {"worst": score})
        return clips

    def _save_clip(self, suite: str, number: int, steps: int, shoot_missing: bool) -> Clip:
        """A film is missing if its episode is from an earlier run, or its batch was too large."""
        films, video = {}, self._design.video
        for title, condition in compared(self._protocol, suite).items():
            films[title] = files.short_hash(json.dumps([condition, number, steps, video])) + ".h5"
            path, film = self._folder / FILMS / films[title], self._held.get((condition, number))
            if not path.exists() and (film or shoot_missing):
                film = film or shoot(self._protocol, condition, steps, number, self._size)
                film.save(path, steps, still=not video)
        return {"suite": suite, "episode": number, "films": films}

    def _remove_films(self, keep: Collection[str]) -> None:
        for path in (self._folder / FILMS).glob("[0-9a-f]" * 12 + ".h5"):  # none of the user's
            if path.name not in keep:
                path.unlink()
