"""Our own episode files, and plain recordings, as datasets that a policy can be shown."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from allweather.core.errors import InputError
from allweather.data.datasets.base import Dataset, Track, with_frame
from allweather.data.episodes import EpisodeFile
from allweather.data.observations import load_observation
from allweather.media.recordings import Recording, scale_frame
from allweather.wrappers.cameras import Camera, find_cameras, frame_space

ROWS_PER_READ = 32


class Collected(Dataset):
    """A file from `collect`, which stores an episode once for each camera.

    Args:
        column: "frames", or "foreground" for a policy that sees that scene.
    """

    kind = "collected"

    def __init__(self, path: Path, column: str = "frames") -> None:
        self.file = file = EpisodeFile(path)
        task = file.header.get("task")
        self.task = None if ":" in str(task) else task  # a file must not name a module to import
        self._column = column
        if column not in file.shapes or "preprocess" in file.header:
            fault = "lacks the" if column not in file.shapes else "was not what the policy saw as"
            raise InputError(
                f"{path} {fault} {column}. Collect it in the policy's own environment, without "
                "--preprocess."
            )
        cameras = find_cameras(frame_space((file.frame_shapes[0][0], file.frame_shapes[0][1])))
        if "layouts" in file.header:
            cameras = TypeAdapter(list[Camera]).validate_python(file.header["layouts"])
        super().__init__(path, cameras, dict(enumerate(file.lengths[:: len(cameras)])))

    def track(self, episode: int, camera: Camera) -> Track:
        return Track(episode, camera, self.lengths[episode], Path(self.path.name))

    def frames(self, track: Track) -> Iterator[np.ndarray]:
        for frame in self._read(track.episode, self.cameras.index(track.camera), self._column):
            yield scale_frame(frame, track.camera.layout.size)

    def steps(self, episode: int) -> Iterator[Any]:
        views = [self.frames(self.track(episode, camera)) for camera in self.cameras]
        if "observations" not in self.file.shapes:
            yield from views[0]
            return
        for obs in map(load_observation, self._read(episode, 0, "observations")):
            for camera, frames in zip(self.cameras, views, strict=True):
                obs = with_frame(camera, next(frames), obs)
            yield obs

    def _read(self, episode: int, camera: int, column: str) -> Iterator[Any]:
        stored = episode * len(self.cameras) + camera
        for start in range(0, self.lengths[episode], ROWS_PER_READ):
            yield from self.file.read_rows(stored, column, slice(start, start + ROWS_PER_READ))


class Videos(Dataset):
    """Each recording is an episode, whose steps are bare frames."""

    kind = "video"

    def __init__(self, path: Path, recordings: Sequence[Recording]) -> None:
        if len({recording.size for recording in recordings}) > 1:
            raise InputError(f"The recordings in {path} differ in size. Give one camera's.")
        self._recordings = recordings
        self.fps = recordings[0].fps
        lengths = {number: recording.length for number, recording in enumerate(recordings)}
        super().__init__(path, find_cameras(frame_space(recordings[0].size)), lengths)

    def track(self, episode: int, camera: Camera) -> Track:
        return Track(episode, camera, self.lengths[episode], self._recordings[episode].path)

    def frames(self, track: Track) -> Iterator[np.ndarray]:
        return self.steps(track.episode)

    def steps(self, episode: int) -> Iterator[Any]:
        return self._recordings[episode].read(range(self.lengths[episode]))

    def recordings(self, episodes: Sequence[int]) -> list[Recording]:
        return [self._recordings[episode] for episode in episodes]
