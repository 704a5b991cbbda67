"""robomimic's datasets: one HDF5 file, with a group `data/demo_N` for each episode."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from allweather.core.errors import InputError
from allweather.data.datasets.arrays import copy_replacing, opened, stored_rows, write_columns
from allweather.data.datasets.base import Rewritable, RowMap, Track, array_space, damaged
from allweather.wrappers.cameras import Camera, Names, find_cameras

CONTROL_HZ = 20  # robosuite's default


class Robomimic(Rewritable):
    """Where a demo has `next_obs`, a track is its `obs` and then the last of those."""

    kind = "robomimic"

    def __init__(self, path: Path, cameras: Names = None) -> None:
        with opened(path) as file:
            data = file["data"]
            self._names = {int(n.removeprefix("demo_")): n for n in data if n.startswith("demo_")}
            demos = {episode: data[name] for episode, name in self._names.items()}
            if raw := [demo.name for demo in demos.values() if "obs" not in demo]:
                raise InputError(
                    f"{path} has no observations in {raw[0]}. Render them with robomimic's "
                    "dataset_states_to_obs.py and its --camera_names."
                )
            lengths = {episode: _length(demo) for episode, demo in demos.items()}
            self._next = {episode: set(demo.get("next_obs", ())) for episode, demo in demos.items()}
            first = _arrays(demos[min(demos)]["obs"]) if demos else {}
            entries = {key: array_space(one.shape[1:], one.dtype) for key, one in first.items()}
            self._compression = {key: one.compression for key, one in first.items()}
            settings = json.loads(data.attrs.get("env_args", "{}")).get("env_kwargs", {})
            self.fps = float(settings.get("control_freq", CONTROL_HZ))
            super().__init__(path, find_cameras(spaces.Dict(entries), cameras), lengths)
            for track in self.tracks():
                for name, rows in self._columns(track).items():
                    wanted = len(rows), *first[track.camera.entry].shape[1:]
                    if (shape := file[name].shape) != wanted:
                        raise damaged(path, f"{name} has the shape {shape}, not {wanted}")

    def track(self, episode: int, camera: Camera) -> Track:
        length = self.lengths[episode] + (camera.entry in self._next[episode])
        return Track(episode, camera, length, Path(self.path.name))

    def rows(self, track: Track) -> Iterator[np.ndarray]:
        (obs, rows), *later = self._columns(track).items()
        last = (stored_rows(self.path, name, rows[-1:]) for name, _ in later)
        return itertools.chain(stored_rows(self.path, obs, rows), *last)

    def steps(self, episode: int) -> Iterator[Any]:
        with opened(self.path) as file:
            demo = file["data"][self._names[episode]]
            columns = _arrays(demo["obs"])
            task = json.loads(demo.attrs.get("ep_meta", "{}")).get("lang")
            for step in range(self.lengths[episode]):
                obs = {key: column[step] for key, column in columns.items()}
                yield {"task": task} | obs if task else obs

    def write_part(self, track: Track, change: RowMap, part: Path, compact: bool) -> None:
        compression = self._compression[track.camera.entry]
        rows = map(change, self.rows(track))
        write_columns(part, rows, self._columns(track), compression=compression)

    def join(self, parts: Mapping[Track, Path], target: Path) -> None:
        copy_replacing(self.path, target, parts.values())

    def _columns(self, track: Track) -> dict[str, range]:
        """The datasets that hold a track, each with the rows of it that it holds."""
        demo, key = f"data/{self._names[track.episode]}", track.camera.entry
        length = self.lengths[track.episode]
        columns = {f"{demo}/obs/{key}": range(length)}
        if track.length > length:
            columns[f"{demo}/next_obs/{key}"] = range(1, length + 1)
        return columns


def _length(demo: h5py.Group) -> int:
    return int(demo.attrs["num_samples"]) if "num_samples" in demo.attrs else len(demo["actions"])


def _arrays(group: h5py.Group) -> dict[str, h5py.Dataset]:
    return {key: one for key, one in group.items() if isinstance(one, h5py.Dataset)}
