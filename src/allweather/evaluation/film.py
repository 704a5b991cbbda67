"""Films: what the first camera showed in an episode, kept while it runs and shown side by side."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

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
        """The number of frames that were filmed."""
        return len(self.columns["rewards"])

    def image(self, name: str, step: int) -> np.ndarray:
        """One of its images at a step."""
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
        """Undoes `save`."""
        file = EpisodeFile(path)
        (columns,) = file.read()
        texts = {key: np.char.decode(columns[key]) for key in _TEXTS}
        return cls(columns | texts, file.header["fps"])


class Recorder:
    """A `watch` for `Protocol.run`, which films some members of the batch.

    Args:
        steps: By member, how many steps to film.
        size: (H, W) to keep the images at. The default is the camera's.
    """

    def __init__(
        self,
        protocol: Protocol,
        condition: Condition,
        steps: Mapping[int, int],
        size: Size | None = None,
    ) -> None:
        self._camera = protocol.task.cameras[0]
        self._changes_scene = get_suite(condition.suite).scene is not None
        self._fps = protocol.task.fps(protocol.config)
        self._steps = steps
        self._size = size or self._camera.layout.size
        self._rows: dict[int, list[dict[str, Any]]] = collections.defaultdict(list)

    def __call__(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            if len(rows := self._rows[sample.member]) <= self._steps.get(sample.member, -1):
                rows.append(self._row(sample))

    def film(self, episode: Episode) -> Film:
        """Hands over the film of an episode that has ended."""
        rows = self._rows.pop(episode.index)
        columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        return Film(columns | {"rewards": episode.columns()["rewards"][: len(rows)]}, self._fps)

    def _row(self, sample: Sample) -> dict[str, Any]:
        corruption, severity = sample.info["corruption"], sample.info["severity"]
        if isinstance(corruption, dict):
            corruption, severity = corruption[self._camera.name], severity[self._camera.name]
        names = corruption.split("+")
        if len(names) > 1 and self._changes_scene:
            del names[0]  # the change of scene is plain to see, and captions are short
        trace = sample.added.get("adapter") or {"input": self._camera.read(sample.obs)[-1]}
        row = {"frames": trace["input"], "corruptions": corruption}
        row["captions"] = "+".join(names) + (f" {severity:.2f}" if severity else "")
        row |= {name: trace[name] for name in ("output", "confidence") if name in trace}
        if "mask" in trace:
            row["restored"] = trace["restored"]
            row["mask"] = np.rint(255 * trace["mask"][..., None]).astype(np.uint8)
        for name in row.keys() & _IMAGES:
            row[name] = resize_frames(row[name][None], self._size)[0].copy()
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


class Comparison:
    """The films of one episode, by title. Iterating gives its pictures.

    Attributes:
        last: The film with the adapter, or else the last one.
    """

    def __init__(self, films: Mapping[str, Film]) -> None:
        self._films = films
        *_, self.last = films.values()

    def __len__(self) -> int:
        return max(film.length for film in self._films.values())

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.picture, range(len(self)))

    def picture(self, step: int) -> np.ndarray:
        """Above, the policy in each condition; below, the adapter. An ended run stands still."""
        panels = []
        for film in self._films.values():
            t = min(step, film.length - 1)
            state = film.columns["captions"][t] if t == step else "ended"
            text = f"{state}, return {film.columns['rewards'][: t + 1].sum():.0f}"
            panels.append(panel(film.image("frames", t), text, WIDTH))
        rows = [[banner(title, WIDTH) for title in self._films], panels]
        if "output" in self.last.columns:
            rows.append(self._adapter_row(min(step, self.last.length - 1)))
        return grid(rows)

    def _adapter_row(self, t: int) -> list[np.ndarray]:
        film = self.last
        shown = {f"Input: {film.columns['captions'][t]}": film.image("frames", t)}
        if "mask" in film.columns:
            shown["Repaired"] = film.image("restored", t)
            shown["Mask"] = film.image("mask", t).repeat(3, -1)
        shown["What the policy sees"] = film.image("output", t)
        # Four small panels and their gaps span the three large ones.
        width = 168 if len(shown) == 4 else WIDTH
        return [panel(image, text, width) for text, image in shown.items()]
