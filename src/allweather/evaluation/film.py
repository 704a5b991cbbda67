"""Films: what each camera showed in an episode, kept while it runs and shown side by side."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core.errors import InputError
from allweather.corruptions.suites import get_suite
from allweather.data.episodes import EpisodeFile, write_episodes
from allweather.evaluation.protocol import Condition, Protocol
from allweather.evaluation.reel import Reel
from allweather.media.panels import banner, framed, grid, panel
from allweather.rollout.runner import Columns, Episode
from allweather.wrappers.cameras import Camera
from allweather.wrappers.transform import Sample

_IMAGES = ("frames", "output", "restored", "mask")
_TEXTS = ("captions", "corruptions", "fallback")
_FALLBACKS = {"hold": "HELD", "pass": "NOT REPAIRED"}
_INNER_COLUMNS = 3
WIDTH = 226


@dataclass(frozen=True)
class Film:
    """Some steps of an episode. A still has only its last images.

    Attributes:
        steps: The agent steps that were kept, rising from 0.
        rewards: What each of those earned since the one before.
        cameras: By name, the `frames` that each gave, with their `captions` and `corruptions`.
            Behind an adapter, also what it traced, with the `mask` from 0 to 255.
        inputs: By name, the `frames` that the user's wrappers made of those for the policy.
        fps: Agent steps a second, if the environment tells.
    """

    steps: np.ndarray
    rewards: np.ndarray
    cameras: dict[str, Columns]
    inputs: dict[str, Columns]
    fps: float | None

    @property
    def columns(self) -> Columns:
        """The first camera's."""
        return next(iter(self.cameras.values()))

    def index(self, step: int) -> int:
        """The last row that is no later than a step. It counts from the end, to suit a still."""
        return int(np.searchsorted(self.steps, step, "right")) - 1 - len(self.steps)

    def save(self, path: Path, still: bool) -> None:
        """Writes an episode file with a group for each camera and input."""
        header = {"fps": self.fps, "cameras": list(self.cameras), "inputs": list(self.inputs)}
        with write_episodes(path, header) as add:
            for view in (*self.cameras.values(), *self.inputs.values()):
                texts = {key: np.char.encode(view[key]) for key in _TEXTS if key in view}
                last = {key: view[key][-1:] for key in _IMAGES if still and key in view}
                add(view | texts | last | {"steps": self.steps, "rewards": self.rewards})

    @classmethod
    def load(cls, path: Path, images: bool = True) -> "Film":
        try:
            file = EpisodeFile(path)
            views = list(file.read(None if images else ["steps", "rewards"]))
        except InputError:
            raise InputError(
                f"The film {path} is damaged. Delete it, and the same command films it again."
            ) from None
        for view in views:
            view |= {key: np.char.decode(view[key]) for key in _TEXTS if key in view}
        cameras = dict(zip(file.header["cameras"], views, strict=False))
        inputs = dict(zip(file.header["inputs"], views[len(cameras) :], strict=True))
        return cls(views[0]["steps"], views[0]["rewards"], cameras, inputs, file.header["fps"])


class Recorder:
    """A `watch` for `Protocol.run`, which films some members of the batch.

    Args:
        steps: By member, how many steps to film.
        width: Wider images are shrunk to this.
        whole: Films to the end instead, in as many frames, by leaving steps out. It also leaves
            out the adapter's repair and mask.
    """

    def __init__(
        self,
        protocol: Protocol,
        condition: Condition,
        steps: Mapping[int, int],
        width: int | None = None,
        whole: bool = False,
    ) -> None:
        self._protocol = protocol
        self._steps = steps
        self._has_scene = get_suite(condition.suite).scene is not None
        self._whole = whole
        self._cameras = {member: Reel(count + 1, width) for member, count in steps.items()}
        self._inputs = {member: Reel(count + 1, width) for member, count in steps.items()}

    def __call__(self, samples: Sequence[Sample]) -> None:
        cameras = self._protocol.task.cameras
        for sample in samples:
            if reel := self._cameras.get(sample.member):
                step = sample.added.get("step", len(reel.calls))
                if self._whole or step <= self._steps[sample.member]:
                    reel.add(step, {c.name: self._view(sample, c) for c in cameras})

    def watch_policy(self, samples: Sequence[Sample]) -> None:
        """Films what the user's wrappers give the policy."""
        cameras = self._protocol.task.policy_cameras or ()
        for sample in samples:
            reel = self._inputs.get(sample.member)
            if reel and (self._whole or len(reel.calls) <= self._steps[sample.member]):
                views = {c.name: {"frames": c.read(sample.obs)[-1].copy()} for c in cameras}
                reel.add(len(reel.calls), views)

    def film(self, episode: Episode) -> Film:
        """Hands over the film of an episode that has ended."""
        reel = self._cameras.pop(episode.index)
        cameras, inputs = reel.close(), self._inputs.pop(episode.index).close()
        returns = np.cumsum([row["rewards"] for row in episode.rows])[reel.steps]
        seconds = frame_seconds(self._protocol)
        skip = statistics.median_high([n for step, n in reel.calls.items() if step] or [1])
        fps = 1 / (seconds * skip) if seconds else None
        return Film(np.array(reel.steps), np.diff(returns, prepend=0), cameras, inputs, fps)

    def _view(self, sample: Sample, camera: Camera) -> dict[str, Any]:
        corruption, severity = sample.info["corruption"], sample.info["severity"]
        if isinstance(corruption, dict):
            corruption, severity = corruption[camera.name], severity[camera.name]
        names = corruption.split("+")
        if len(names) > 1 and self._has_scene:
            del names[0]  # the change of scene is plain to see, and captions are short
        caption = "+".join(names) + (f" {severity:.2f}" if severity else "")
        view = {"corruptions": corruption, "captions": caption}
        if "adapter" not in sample.added:
            return view | {"frames": camera.read(sample.obs)[-1].copy()}
        trace = sample.added["adapter"][camera.name]
        view |= {"frames": trace["input"].copy(), "output": trace["output"].copy()}
        view |= {key: trace[key] for key in ("confidence", "fallback") if key in trace}
        if "mask" in trace and not self._whole:
            view["restored"] = trace["restored"].copy()
            view["mask"] = np.rint(255 * trace["mask"]).astype(np.uint8)
        return view


def frame_seconds(protocol: Protocol) -> float | None:
    """The time from one frame of a camera to the next, if the environment tells."""
    seconds = protocol.task.step_seconds
    return seconds * (protocol.config.action_repeat or 1) if seconds else None


def shoot(
    protocol: Protocol,
    condition: Condition,
    steps: int,
    number: int = 0,
    width: int | None = None,
    whole: bool = False,
) -> Film:
    """Runs an episode for the sake of its film. The arguments are as for `Recorder`."""
    recorder = Recorder(protocol, condition, {0: steps}, width, whole)
    options = watching(protocol, [recorder])
    (episode,) = protocol.run(condition, [number], max_steps=None if whole else steps, **options)
    return recorder.film(episode)


def watching(protocol: Protocol, recorders: Sequence[Recorder]) -> dict[str, Any]:
    """The arguments of `Protocol.run` by which these film it."""

    def watch(samples: Sequence[Sample]) -> None:
        for recorder in recorders:
            recorder(samples)

    def watch_policy(samples: Sequence[Sample]) -> None:
        for recorder in recorders:
            recorder.watch_policy(samples)

    if not recorders:
        return {}
    return {"watch": watch, "watch_policy": watch_policy if protocol.task.policy_cameras else None}


def compared(protocol: Protocol, suite: str) -> dict[str, Condition]:
    """The conditions that a clip of a suite shows side by side, by title."""
    title = "Clean" if suite == "clean" else f"Under {suite}"
    conditions = {"Clean": protocol.condition("clean"), title: protocol.condition(suite)}
    if protocol.adapter:
        conditions[f"{title}, with the adapter"] = protocol.condition(suite, adapted=True)
    return conditions


def side_by_side(
    films: Mapping[str, Film], steps: Sequence[int] | None = None
) -> Iterator[np.ndarray]:
    """Yields a picture of each of some steps, or of all, for the films of one episode by title.

    A column shows what the policy was given in one condition, a camera to a row. Below is what
    the last one's adapter was given. A run that has ended stands still.
    """
    *_, last = films.values()
    for step in steps or range(max(film.steps[-1] for film in films.values()) + 1):
        columns = [_column(title, film, step) for title, film in films.items()]
        rows = list(zip(*columns, strict=True))
        inner = tuple(_inside_adapter(last, last.index(step)))
        for start in range(0, len(inner), _INNER_COLUMNS):
            row = inner[start : start + _INNER_COLUMNS]
            rows.append((banner("", WIDTH),) * (len(films) - len(row)) + row)  # under the last run
        yield grid(rows)


def _column(title: str, film: Film, step: int) -> list[np.ndarray]:
    t = film.index(step)
    earned = film.rewards[: len(film.steps) + t + 1].sum()
    state = "ended at step" if step > film.steps[-1] else "step"
    score = f"{state} {film.steps[t]}, return {earned:.{0 if abs(earned) >= 100 else 2}f}"
    column = [banner(title, WIDTH), banner(score, WIDTH)]
    for name, view in film.cameras.items():
        fallback = _FALLBACKS.get(view["fallback"][t]) if "fallback" in view else None
        caption = _named(name, f"{fallback}, " if fallback else "") + view["captions"][t]
        picture = panel(view.get("output", view["frames"])[t], caption, WIDTH)
        column.append(framed(picture) if fallback else picture)
    for name, view in film.inputs.items():
        column.append(panel(view["frames"][t], _named(name, "after preprocessing"), WIDTH))
    return column


def _inside_adapter(film: Film, t: int) -> Iterator[np.ndarray]:
    for name, view in film.cameras.items():
        if "output" in view:
            yield panel(view["frames"][t], _named(name, "the adapter's input"), WIDTH)
        if "mask" in view:
            yield panel(view["restored"][t], _named(name, "its repair"), WIDTH)
            yield panel(view["mask"][t] / 255, _named(name, "its mask"), WIDTH)


def _named(camera: str, text: str) -> str:
    return f"{camera}: {text}" if camera else text
