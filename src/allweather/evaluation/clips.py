"""Which episodes an evaluation's page shows, and filming them while they are scored."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from allweather.core import files
from allweather.evaluation.film import WIDTH, Film, Recorder, compared, shoot
from allweather.evaluation.protocol import Condition, Protocol, Row
from allweather.evaluation.statistics import Metric
from allweather.rollout.runner import Episode

CLIP_STEPS = 160
MAX_CLIPS = 8
# Any episode may be the worst, so whole batches are filmed, within this many pixels. Long episodes
# lose frames to fit. Where fewer than the least would be left, the worst is played again instead.
MAX_FILM_PIXELS = 24_000_000
MIN_FRAMES, MAX_FRAMES = 64, 320

Clip = dict[str, Any]
Key = tuple[Condition, int]


class Recorders(NamedTuple):
    """What films the `opening` of a batch's first episode, and the `whole` of each."""

    opening: Recorder | None
    whole: Recorder | None


class Filming:
    """Keeps films of the first episode of some suites, and of the worst episode of all.

    Args:
        folder: For the films.
        rows: The finished episodes, to which the caller adds.
        shown: The suites of the table, clean first.
        suites: All that are run.
        video: Whether clips move, or are stills.
    """

    def __init__(
        self,
        folder: Path,
        protocol: Protocol,
        rows: Mapping[Key, Row],
        shown: Sequence[str],
        suites: Sequence[str],
        episodes: int,
        metric: Metric,
        video: bool,
    ) -> None:
        self._folder = folder
        self._protocol = protocol
        self._rows = rows
        self._metric = metric
        self._video = video
        self._opened = list(shown[1 : 1 + MAX_CLIPS])
        if protocol.adapter or not self._opened:
            self._opened.append("clean")
        suites = [suite for suite in suites if suite != "clean"] or ["clean"]
        self._candidates = self._conditions(suites)
        self._deployed = {protocol.condition(suite, bool(protocol.adapter)) for suite in suites}
        kept = [key for key in rows if key[0] in self._deployed and key[1] < episodes]
        self._worst = min(kept, key=self._rank, default=None)
        self._held: dict[Key, Film] = {}
        if not rows:
            self._remove_films(keep=())

    def recorders(self, condition: Condition, numbers: Sequence[int]) -> Recorders:
        """Returns those that must watch a batch."""
        opening = whole = None
        if numbers[0] == 0 and condition in self._conditions(self._opened):
            opening = Recorder(self._protocol, condition, {0: CLIP_STEPS}, WIDTH)
        if condition in self._candidates and (frames := self._max_frames(len(numbers))):
            members = dict.fromkeys(range(len(numbers)), frames)
            whole = Recorder(self._protocol, condition, members, WIDTH, whole=True)
        return Recorders(opening, whole)

    def turn_to(self, condition: Condition, numbers: Sequence[int]) -> None:
        """Drops the films that the episodes of this batch cannot be shown beside."""
        # The worst episode is shown beside the clean run and the bare one, which come just before.
        beside = {self._protocol.condition("clean"), self._protocol.condition(condition.suite)}
        self._held = {k: f for k, f in self._held.items() if k[0] in beside and k[1] in numbers}

    def finish(self, key: Key, episode: Episode, recorders: Recorders) -> None:
        """Takes an episode of that batch, once it has its row."""
        opening, whole = recorders
        if opening and key[1] == 0:
            opening.film(episode).save(self._path(key, CLIP_STEPS), still=not self._video)
        if whole:
            self._held[key] = whole.film(episode)
        if key[0] in self._deployed:
            self._worst = min(self._worst or key, key, key=self._rank)

    def save_worst(self, condition: Condition, numbers: Sequence[int]) -> None:
        """Saves the films of the worst episode so far, if it is of this batch, which has ended."""
        if self._worst and self._worst[0] == condition and (number := self._worst[1]) in numbers:
            for beside in compared(self._protocol, condition.suite).values():
                if film := self._held.get((beside, number)):
                    film.save(self._path((beside, number), None), still=not self._video)

    def clips(self) -> list[Clip]:
        """Lists the clips, the worst episode last. Shoots missing films, and removes spare ones."""
        assert self._worst
        clips = [self._clip(suite, 0, CLIP_STEPS) for suite in self._opened]
        condition, number = self._worst
        score = float(self._rows[self._worst].get(self._metric) or 0)
        clips.append(self._clip(condition.suite, number, None) | {"worst": score})
        self._remove_films(keep={name for clip in clips for name in clip["films"].values()})
        return clips

    def _remove_films(self, keep: Collection[str]) -> None:
        for path in self._folder.glob("[0-9a-f]" * 12 + ".h5"):  # none of the user's
            if path.name not in keep:
                path.unlink()

    def _clip(self, suite: str, number: int, steps: int | None) -> Clip:
        """A film is missing if its episode is from an earlier run, or its batch was too large."""
        films, is_true = {}, True
        frames = steps or self._max_frames(1) or MIN_FRAMES
        for title, condition in compared(self._protocol, suite).items():
            path = self._path((condition, number), steps)
            if not path.exists():
                film = shoot(self._protocol, condition, frames, number, WIDTH, whole=not steps)
                film.save(path, still=not self._video)
            films[title] = path.name
            is_true &= _agrees(Film.load(path, images=False), self._rows[condition, number], steps)
        return {"suite": suite, "episode": number, "films": films, "as_scored": is_true}

    def _path(self, key: Key, steps: int | None) -> Path:
        """Is named after the episode's result too, so that no film outlives its row."""
        row = self._rows[key]
        result = [row.get(name) for name in ("suite_hash", "return", "length")]
        name = files.short_hash(json.dumps([key, steps, self._video, result]))
        return self._folder / f"{name}.h5"

    def _rank(self, key: Key) -> tuple[float, float, str, int]:
        row = self._rows[key]
        return float(row.get(self._metric) or 0), row["return"], key[0].suite, key[1]

    def _conditions(self, suites: Sequence[str]) -> set[Condition]:
        return {c for suite in suites for c in compared(self._protocol, suite).values()}

    def _max_frames(self, batch: int) -> int | None:
        """How many frames of each episode of a batch fit, or None if those are too few."""
        if not self._video:
            return 1
        task = self._protocol.task
        sizes = [camera.layout.size for camera in (*task.cameras, *(task.policy_cameras or ()))]
        pixels = sum(height * width * min(WIDTH / width, 1) ** 2 for height, width in sizes)
        frames = min(int(MAX_FILM_PIXELS / (batch * pixels)), MAX_FRAMES)
        is_enough = frames >= MIN_FRAMES or frames > task.max_steps(self._protocol.config)
        return frames if is_enough else None


def _agrees(film: Film, row: Row, steps: int | None) -> bool:
    """Whether a film may be that of a row's episode. A replay need not go as the first run did."""
    if steps and row["length"] > steps:
        return bool(film.steps[-1] == steps)
    is_as_long = bool(film.steps[-1] == row["length"])
    return is_as_long and math.isclose(film.rewards.sum(), row["return"], abs_tol=1e-6)
