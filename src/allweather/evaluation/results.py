"""An evaluation's folder: running what it lacks, and reading it back."""

import itertools
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.progress import progress
from allweather.evaluation.film import Film, Recorder, compared, shoot
from allweather.evaluation.protocol import FORMAT, Condition, Protocol
from allweather.evaluation.severity import SeveritySweep, read_severities
from allweather.evaluation.statistics import Metric, Score, summarise

log = logging.getLogger(__name__)

EPISODES, SUMMARY, FILMS = "episodes.jsonl", "report.json", "films"
CLIP_STEPS = 160
MAX_CLIPS = 8
MAX_FILM_WIDTH = 226
# Any episode of a severity sweep may be the worst, so a whole batch's films are held in memory.
BATCH_FILM_PIXELS = 40_000_000

Row = dict[str, Any]


@dataclass(frozen=True)
class Design:
    """What is asked of an evaluation.

    Attributes:
        conditions: All that are run: first the `tabled` ones, then the severities and the baseline.
        tabled: How many of them the table of scores shows.
        severities: By operator, the suites of its severity sweep, each with its severity.
        episodes: How many in each condition.
        metric: What is scored.
        video: Whether clips move, or are stills.
    """

    conditions: Sequence[Condition]
    tabled: int
    severities: Mapping[str, Mapping[str, float]]
    episodes: int
    metric: Metric
    video: bool

    @property
    def suites(self) -> list[str]:
        """Those of the table, with clean first."""
        return list(dict.fromkeys(c.suite for c in self.conditions[: self.tabled]))


@dataclass(frozen=True)
class Results:
    """A finished evaluation, from its files alone.

    Attributes:
        design: What was asked.
        about: What ran and where, and the clips of the page.
        rows: One for each episode of the design.
        scores: Those of the table.
        sweeps: One for each operator that was swept, without the adapter and with it.
    """

    design: Design
    about: dict[str, Any]
    rows: list[Row]
    scores: list[Score]
    sweeps: list[SeveritySweep]

    @classmethod
    def read(cls, folder: Path) -> "Results":
        """Reads `report.json` and the rows that it asks for."""
        about = files.read_json(folder / SUMMARY)
        files.check_format(folder / SUMMARY, about.get("format"), FORMAT)
        asked = about.pop("design")
        design = Design(**asked | {"conditions": [Condition(*c) for c in asked["conditions"]]})
        stored = {_key(row): row for row in files.read_rows(folder / EPISODES)}
        rows = []
        for condition, number in itertools.product(design.conditions, range(design.episodes)):
            # An earlier run may have had other names for the same weights.
            names = {
                "policy": about["policy"],
                "adapter": about["adapter"] if condition.adapted else None,
            }
            rows.append(stored[condition, number] | ({} if condition.baseline else names))
        scores = summarise(rows, design.metric)
        sweeps = read_severities(design.severities, scores)
        return cls(design, about, rows, scores[: design.tabled], sweeps)


class Runs:
    """Fills a folder with the rows of a design, and with films of those that the page shows."""

    def __init__(self, folder: Path, protocol: Protocol, design: Design, batch: int) -> None:
        self._folder = folder
        self._protocol = protocol
        self._design = design
        self._batch = min(batch, design.episodes) if protocol.policy.batched else 1
        self._rows = {_key(row): row for row in self._kept_rows()}
        self._swept = {suite for steps in design.severities.values() for suite in steps}
        height, width = protocol.task.cameras[0].layout.size
        scale = min(MAX_FILM_WIDTH / width, 1)
        self._size = max(round(scale * height), 1), round(scale * width)
        self._worst_steps = max(BATCH_FILM_PIXELS // (self._batch * math.prod(self._size)), 1)
        self._held: dict[tuple[Condition, int], Film] = {}

    def complete(self, about: Mapping[str, Any]) -> None:
        """Runs the missing episodes, and writes `report.json` with `about` in it."""
        steps, counted = self._protocol.task.max_steps(self._protocol.config), 0
        jobs = list(self._missing())
        with progress("Evaluating", steps * sum(len(numbers) for _, numbers in jobs)) as bar:
            for condition, numbers in jobs:
                label = condition.suite + (" with the adapter" if condition.adapted else "")
                bar.update(counted, "a random policy" if condition.baseline else label)
                self._run(condition, numbers, bar.advance)
                counted += steps * len(numbers)
        clips = self._clips()
        self._save_films(clips, shoot_missing=True)
        shown = {name for clip in clips for name in clip["films"].values()}
        for path in (self._folder / FILMS).glob("*.h5"):
            if path.name not in shown:
                path.unlink()
        summary = {"format": FORMAT, "design": vars(self._design), **about, "clips": clips}
        files.write_json(self._folder / SUMMARY, summary)

    def _kept_rows(self) -> list[Row]:
        """Reads the rows of an earlier run, and refuses those that do not compare with new ones."""
        path, protocol = self._folder / EPISODES, self._protocol
        hashes = {c.suite: protocol.suite_hash(c) for c in self._design.conditions}
        output = protocol.adapter and protocol.adapter.output
        rows = files.read_rows(path)
        for line, row in enumerate(rows, start=1):
            if not {"suite", "suite_hash", "adapter", "scene", "episode", "return"} <= row.keys():
                raise InputError(f"Line {line} of {path} is not an episode's row. Remove it.")
            files.check_format(path, row.get("format"), FORMAT)
            if row["suite_hash"] != hashes.get(row["suite"], row["suite_hash"]):
                raise InputError(
                    f"{path} holds results under another definition of {row['suite']!r}, or on "
                    "other backgrounds, which do not compare with new ones. Choose another output "
                    "folder."
                )
            if row["adapter"] and row.get("adapter_output", output) != output:
                raise InputError(
                    f"{path} holds results with the adapter's {row['adapter_output']} output, not "
                    f"its {output} one. Choose another output folder."
                )
        if rows and (code := unhashed(protocol)):
            names = (path.with_name(f"episodes-{number}.jsonl") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            log.info("The %s's code may have changed, so its old results moved to %s.", code, kept)
            rows = []
        if rows:
            log.info("Keeping the %d finished episodes in %s.", len(rows), path)
        else:
            for film in (self._folder / FILMS).glob("*.h5"):
                film.unlink()
        files.write_rows(path, rows)  # without any half-written last row
        return rows

    def _missing(self) -> Iterator[tuple[Condition, list[int]]]:
        """Yields batches. Conditions take turns, so that a stopped run has pairs."""
        design = self._design
        for first, condition in itertools.product(
            range(0, design.episodes, self._batch), design.conditions
        ):
            numbers = range(first, min(first + self._batch, design.episodes))
            if missing := [i for i in numbers if (condition, i) not in self._rows]:
                yield condition, missing

    def _run(
        self, condition: Condition, numbers: list[int], on_step: Callable[[int], None]
    ) -> None:
        protocol, steps = self._protocol, {}
        clean = protocol.condition("clean")
        if self._swept and (condition == clean or condition.suite in self._swept):
            steps = dict.fromkeys(range(len(numbers)), self._worst_steps)
        if numbers[0] == 0 and any(condition in self._shown(s) for s in self._filmed_suites()):
            steps[0] = max(steps.get(0, 0), CLIP_STEPS)
        # The worst episode is shown beside the clean run and the bare one, which come just before.
        beside = {clean, protocol.condition(condition.suite)}
        self._held = {
            k: film for k, film in self._held.items() if k[0] in beside and k[1] in numbers
        }
        recorder = Recorder(protocol, condition, steps, self._size)
        for episode in protocol.run(
            condition, numbers, recorder if steps else None, on_step=on_step
        ):
            key = condition, numbers[episode.index]
            self._rows[key] = protocol.row(*key, episode)
            files.append_row(self._folder / EPISODES, self._rows[key])
            if episode.index in steps:
                self._held[key] = recorder.film(episode)
        if steps:
            self._save_films(self._clips(), shoot_missing=False)

    def _filmed_suites(self) -> list[str]:
        return self._design.suites[1 : 1 + MAX_CLIPS] or ["clean"]

    def _shown(self, suite: str) -> list[Condition]:
        return list(compared(self._protocol, suite).values())

    def _clips(self) -> list[dict[str, Any]]:
        """Lists the first episode of each suite, and the worst so far of the severity sweeps."""
        design, adapted = self._design, self._protocol.adapter is not None
        clips = [self._clip(suite, 0, None) for suite in self._filmed_suites()]
        candidates = [
            (float(row.get(design.metric) or 0), condition.suite, number)
            for (condition, number), row in self._rows.items()
            if condition.suite in self._swept
            and condition.adapted == adapted
            and number < design.episodes
        ]
        if candidates:
            score, suite, number = min(candidates)
            clips.append(self._clip(suite, number, score))
        return clips

    def _clip(self, suite: str, number: int, worst_score: float | None) -> dict[str, Any]:
        steps = CLIP_STEPS if worst_score is None else self._worst_steps
        films = {
            title: files.short_hash(json.dumps([condition, number, steps, self._design.video]))
            + ".h5"
            for title, condition in compared(self._protocol, suite).items()
        }
        return {
            "suite": suite,
            "episode": number,
            "steps": steps,
            "worst": worst_score,
            "films": films,
        }

    def _save_films(self, clips: Sequence[Mapping[str, Any]], shoot_missing: bool) -> None:
        """A film is missing at the end only if its episode is from an earlier run."""
        for clip in clips:
            number, steps = clip["episode"], clip["steps"]
            for name, condition in zip(
                clip["films"].values(), self._shown(clip["suite"]), strict=True
            ):
                path = self._folder / FILMS / name
                film = self._held.get((condition, number))
                if path.exists() or not (film or shoot_missing):
                    continue
                film = film or shoot(self._protocol, condition, steps, number, self._size)
                film.cut(steps, still=not self._design.video).save(path)


def unhashed(protocol: Protocol) -> str | None:
    """Names a part that is the user's code, and so may differ from one run to the next."""
    if protocol.policy.hash is None:
        return "policy"
    if protocol.adapter and protocol.adapter.hash is None:
        return "adapter"
    return None if protocol.task.is_named else "environment"


def _key(row: Row) -> tuple[Condition, int]:
    condition = Condition(
        row["suite"], bool(row["adapter"]), row["scene"], bool(row.get("baseline"))
    )
    return condition, row["episode"]
