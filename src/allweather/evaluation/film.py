"""Films: what the first camera showed in an episode, kept while it runs and shown side by side."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from allweather.core.errors import InputError
from allweather.corruptions.suites import get_suite
from allweather.data.episodes import EpisodeFile, write_episodes
from allweather.evaluation.protocol import Condition, Protocol
from allweather.media.frames import Size, resize_frames
from allweather.media.panels import banner, grid, panel
from allweather.rollout.runner import Columns, Episode
from allweather.wrappers.transform import Sample

_IMAGES = ("frames", "output", "restored", "mask")
_TEXTS = ("captions", "corruptions")
WIDTH = 226


class Film(NamedTuple):
    """The start of an episode.

    Attributes:
        columns: By step: the `frames` that the camera gave, their `captions` and `corruptions`,
            and the `rewards`. Behind an adapter, also its `output`, and its `restored`, `mask`
            (0 to 255) and `confidence` where it has them. A still has only its last images.
        fps: The rate to play it at.
    """

    columns: Columns
    fps: float

    @property
    def length(self) -> int:
        return len(self.columns["rewards"])

    def image(self, name: str, step: int) -> np.ndarray:
        return self.columns[name][step - self.length]

    def save(self, path: Path, steps: int, still: bool) -> None:
        """Writes its first steps as an episode file."""
        columns = {name: column[: steps + 1] for name, column in self.columns.items()}
        if still:
            columns |= {name: columns[name][-1:] for name in _IMAGES if name in columns}
        with write_episodes(path, {"fps": self.fps}) as add:
            add(columns | {name: np.char.encode(columns[name]) for name in _TEXTS})

    @classmethod
    def load(cls, path: Path) -> "Film":
        try:
            file = EpisodeFile(path)
            (columns,) = file.read()
        except InputError:
            raise InputError(
                f"The film {path} is damaged. Delete it, and the same command films it again."
            ) from None
        texts = {key: np.char.decode(columns[key]) for key in _TEXTS}
        return cls(columns | texts, file.header["fps"])


@dataclass
class Recorder:
    """A `watch` for `Protocol.run`, which films some members of the batch.

    Attributes:
        steps: By member, how many steps to film.
        size: (H, W) to keep the images at. The default is the camera's.
    """

    protocol: Protocol
    condition: Condition
    steps: Mapping[int, int]
    size: Size | None = None
    _rows: dict[int, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))

    def __call__(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            if len(rows := self._rows[sample.member]) <= self.steps.get(sample.member, -1):
                rows.append(self._row(sample))

    def film(self, episode: Episode) -> Film:
        """Hands over the film of an episode that has ended."""
        rows = self._rows.pop(episode.index)
        columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        columns["rewards"] = episode.columns()["rewards"][: len(rows)]
        return Film(columns, self.protocol.task.fps(self.protocol.config))

    def _row(self, sample: Sample) -> dict[str, Any]:
        camera = self.protocol.task.cameras[0]
        corruption, severity = sample.info["corruption"], sample.info["severity"]
        if isinstance(corruption, dict):
            corruption, severity = corruption[camera.name], severity[camera.name]
        names = corruption.split("+")
        if len(names) > 1 and get_suite(self.condition.suite).scene:
            del names[0]  # the change of scene is plain to see, and captions are short
        trace = sample.added.get("adapter", {}).get(camera.name)
        trace = trace or {"input": camera.read(sample.obs)[-1]}
        row = {"frames": trace["input"], "corruptions": corruption}
        row["captions"] = "+".join(names) + (f" {severity:.2f}" if severity else "")
        row |= {name: trace[name] for name in ("output", "confidence") if name in trace}
        if "mask" in trace:
            row["restored"] = trace["restored"]
            row["mask"] = np.rint(255 * trace["mask"][..., None]).astype(np.uint8)
        for name in row.keys() & _IMAGES:
            row[name] = resize_frames(row[name][None], self.size or camera.layout.size)[0].copy()
        return row


def shoot(
    protocol: Protocol, condition: Condition, steps: int, number: int = 0, size: Size | None = None
) -> Film:
    """Runs the first steps of an episode for the sake of its film."""
    recorder = Recorder(protocol, condition, {0: steps}, size)
    (episode,) = protocol.run(condition, [number], recorder, max_steps=steps)
    return recorder.film(episode)


def compared(protocol: Protocol, suite: str) -> dict[str, Condition]:
    """The conditions that a clip of a suite shows side by side, by title."""
    conditions = {"Clean": protocol.condition("clean")}
    if suite != "clean":
        conditions[f"Under {suite}"] = protocol.condition(suite)
    if protocol.adapter:
        conditions[f"Under {suite}, with the adapter"] = protocol.condition(suite, adapted=True)
    return conditions


def side_by_side(films: Mapping[str, Film], start: int = 0) -> Iterator[np.ndarray]:
    """Yields a picture of each step from `start` on, for the films of one episode by title.

    Above is the policy in each condition; below, the last one's adapter. An ended run stands still.
    """
    *_, last = films.values()
    for step in range(start, max(film.length for film in films.values())):
        panels = []
        for film in films.values():
            t = min(step, film.length - 1)
            state = film.columns["captions"][t] if t == step else "ended"
            text = f"{state}, return {film.columns['rewards'][: t + 1].sum():.0f}"
            panels.append(panel(film.image("frames", t), text, WIDTH))
        rows = [[banner(title, WIDTH) for title in films], panels]
        if "output" in last.columns:
            rows.append(_adapter_row(last, min(step, last.length - 1)))
        yield grid(rows)


def _adapter_row(film: Film, t: int) -> list[np.ndarray]:
    shown = {f"Input: {film.columns['captions'][t]}": film.image("frames", t)}
    if "mask" in film.columns:
        shown["Repaired"] = film.image("restored", t)
        shown["Mask"] = film.image("mask", t).repeat(3, -1)
    shown["What the policy sees"] = film.image("output", t)
    # Four small panels and their gaps span the three large ones.
    width = 168 if len(shown) == 4 else WIDTH
    return [panel(image, text, width) for text, image in shown.items()]
