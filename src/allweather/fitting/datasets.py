"""A robot dataset as an episode file: the same runs of steps from every camera."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from allweather.core.progress import progress
from allweather.data.datasets.base import Dataset
from allweather.data.episodes import write_episodes
from allweather.data.observations import dump_observation
from allweather.fitting.recordings import FootageSplit, sample_runs
from allweather.fitting.sizes import cut_to
from allweather.media.recordings import Span, scale_frame
from allweather.wrappers.cameras import Camera


class DatasetSplit(FootageSplit):
    """Stores each step's other entries too, so that a policy can be shown it again."""

    def __init__(
        self, dataset: Dataset, side: int | None, max_frames: int | None, seed: int
    ) -> None:
        self.dataset = dataset
        recordings = dataset.recordings(list(dataset.lengths))
        self._tracks = dict(zip(recordings, dataset.tracks(), strict=True))
        super().__init__(recordings, None, side, max_frames, seed)

    @property
    def unseen_episodes(self) -> list[int]:
        """Those that are held out whole."""
        whole = (span.recording for span in self.held_out if not span.start)
        return sorted({self._tracks[recording].episode for recording in whole})

    def write(self, path: Path, **header: Any) -> None:
        cameras, spans = self.dataset.cameras, list(self._runs)
        header |= {"recordings": [], "starts": [], "held_out": [], "groups": []}
        header["layouts"] = TypeAdapter(list[Camera]).dump_python(list(cameras))
        with write_episodes(path, header) as add, progress("Sampling", self._count) as bar:
            for first in range(0, len(spans), len(cameras)):
                views = spans[first : first + len(cameras)]
                steps = enumerate(self.dataset.steps(self._tracks[views[0].recording].episode))
                for run in self._runs[views[0]]:
                    later = (obs for step, obs in steps if step >= run.start)
                    rows = [self._row(obs, views) for obs in itertools.islice(later, run.length)]
                    observations, *frames = map(np.stack, zip(*rows, strict=True))
                    for view, column in zip(views, frames, strict=True):
                        number = len(header["recordings"])
                        if view in self.held_out:
                            header["held_out"].append(number)
                        header["groups"].append(number // len(cameras))
                        header["recordings"].append(view.recording.name)
                        header["starts"].append(run.start)
                        add({"frames": column, "observations": observations})
                        bar.advance(run.length)

    def _sample(self, spans: Sequence[Span], count: int, length: int) -> dict[Span, list[Span]]:
        number = len(self.dataset.cameras)
        episodes = {spans[i]: spans[i : i + number] for i in range(0, len(spans), number)}
        return {
            view: [run._replace(recording=view.recording) for run in runs]
            for span, runs in sample_runs(list(episodes), max(count // number, 2), length).items()
            for view in episodes[span]
        }

    def _row(self, obs: Any, views: Sequence[Span]) -> list[Any]:
        frames = []
        for camera, (recording, _, _) in zip(self.dataset.cameras, views, strict=True):
            cover, middle = cut_to(recording.size, self._sizes[recording])
            frames.append(scale_frame(camera.read(obs)[0], cover)[middle])
        return [dump_observation(obs), *frames]
