"""LeRobot's datasets, v2.1 and v3.0: rows in Parquet, and each camera in MP4 or among the rows."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from allweather.core import files
from allweather.core.errors import InputError
from allweather.data.datasets import arrays, lerobot_metadata, tables
from allweather.data.datasets.base import Rewritable, RowMap, Track, damaged, reading
from allweather.data.datasets.lerobot_metadata import INFO, KEYFRAME_INTERVAL
from allweather.media.encoding import join_videos, write_video
from allweather.media.footage import Footage, Frame
from allweather.media.video import open_video
from allweather.wrappers.cameras import Camera, Names, find_cameras

VERSIONS = ("v2.0", "v2.1", "v3.0")


class LeRobot(Rewritable):
    """In v3.0 episodes share files, and each camera has its own file numbers and offsets."""

    kind = "LeRobot"
    has_timestamps = True

    def __init__(self, path: Path, cameras: Names = None) -> None:
        self.path = path
        self._info = info = files.read_json(path / INFO)
        if (version := info.get("codebase_version")) not in VERSIONS:
            raise InputError(
                f"{path / INFO} is of version {version}, and allweather reads "
                f"{', '.join(VERSIONS)}. Convert it with LeRobot."
            )
        self._episodes = lerobot_metadata.read_episodes(path, version == "v3.0")
        self._episode_numbers = functools.lru_cache(8)(self._read_episode_numbers)
        with reading(path / INFO):
            self.fps = float(info["fps"])
            self._features = info["features"]
            self._pictures: dict[str, Any] = {
                key: spaces.Box(0, 255, _picture_shape(feature), np.uint8)
                for key, feature in self._features.items()
                if feature["dtype"] in ("video", "image") and not _is_depth(feature)
            }
            lengths = {number: int(row["length"]) for number, row in self._episodes.items()}
            if len(lengths) != (total := info["total_episodes"]):
                raise damaged(path / "meta", f"it lists {len(lengths)} of {total} episodes")
            super().__init__(path, find_cameras(spaces.Dict(self._pictures), cameras), lengths)
            for episode, key in itertools.product(self.lengths, [None, *self._pictures]):
                self._file(episode, key)

    def track(self, episode: int, camera: Camera) -> Track:
        return Track(episode, camera, self.lengths[episode], self._file(episode, camera.entry))

    def rows(self, track: Track) -> Iterator[np.ndarray]:
        return self._read_pictures(track.episode, track.camera.entry)

    def steps(self, episode: int) -> Iterator[Any]:
        pictures = {key: self._read_pictures(episode, key) for key in self._pictures}
        kinds = {key: feature["dtype"] for key, feature in self._features.items()}
        others = [key for key, kind in kinds.items() if kind not in ("video", "image")]
        with reading(self.root / self._file(episode)):
            for batch in self._batches(episode, others):
                for row in range(len(batch)):
                    step = {key: tables.to_numpy(batch[key][row]) for key in others}
                    step |= {key: next(frames) for key, frames in pictures.items()}
                    yield step | {"task": self._tasks[int(step["task_index"])]}

    def part_suffix(self, track: Track) -> str:
        return ".mp4" if self._is_video(track.camera.entry) else ".h5"

    def write_part(self, track: Track, change: RowMap, part: Path, compact: bool) -> None:
        key = track.camera.entry
        if not self._is_video(key):
            rows = (arrays.encode_picture(change(row), "PNG") for row in self.rows(track))
            arrays.write_columns(part, rows, {"frames": range(track.length)})
            return

        def changed(frame: Frame) -> Frame:
            row = change(self._as_row(frame, key))
            return frame._replace(pixels=row if row.shape[2] == 3 else row.repeat(3, 2))

        with self._open_video(track.episode, key, precise=True) as footage:
            footage.frames, footage.original = map(changed, footage.frames), None
            write_video(part, footage, compact, KEYFRAME_INTERVAL)

    def join(self, parts: Mapping[Track, Path], target: Path) -> None:
        first = next(iter(parts))
        source = self.root / first.file
        if self._is_video(first.camera.entry):
            tracks = sorted(parts, key=lambda one: self._start(one.episode, one.camera.entry))
            join_videos([parts[track] for track in tracks], source, target)
            return
        places = {track: self._places(track.episode) for track in parts}

        def changes(batch: Any, start: int) -> dict[tables.Keys, Any]:
            found: dict[tables.Keys, Any] = {}
            for track, own in places.items():
                first, stop = max(own.start, start), min(own.stop, start + len(batch))
                if first < stop:
                    keys = track.camera.entry, "bytes"
                    values = found.setdefault(keys, tables.leaf(batch, keys).to_pylist())
                    rows = range(first - own.start, stop - own.start)
                    new = arrays.stored_rows(parts[track], "frames", rows)
                    values[first - start : stop - start] = [row.tobytes() for row in new]
            return found

        tables.rewrite(source, target, changes)

    def update_metadata(
        self, root: Path, out: Path, histogram: Callable[[Track], np.ndarray], compact: bool
    ) -> None:
        cameras = {camera.entry: camera for camera in self.cameras}

        def of_episode(episode: int, key: str) -> np.ndarray:
            return histogram(self.track(episode, cameras[key]))[: cameras[key].layout.lengths[3]]

        lerobot_metadata.update_statistics(self.path, root, list(cameras), self.lengths, of_episode)
        sizes = {key: cameras[key].layout.size for key in cameras if self._is_video(key)}
        lerobot_metadata.update_codecs(root, sizes, compact)

    @functools.cached_property
    def _tasks(self) -> dict[int, str]:
        return lerobot_metadata.read_tasks(self.path)

    def _is_video(self, key: str | None) -> bool:
        return key is not None and self._features[key]["dtype"] == "video"

    def _file(self, episode: int, key: str | None = None) -> Path:
        """The file that holds a camera's frames, or else the episode's rows."""
        row, is_video = self._episodes[episode], self._is_video(key)
        prefix = f"videos/{key}" if is_video else "data"
        name = self._info["video_path" if is_video else "data_path"].format(
            video_key=key,
            episode_index=episode,
            episode_chunk=episode // self._info["chunks_size"],
            chunk_index=row.get(f"{prefix}/chunk_index"),
            file_index=row.get(f"{prefix}/file_index"),
        )
        return self.find(name)

    def _start(self, episode: int, key: str) -> float:
        return self._episodes[episode].get(f"videos/{key}/from_timestamp", 0.0)

    def _read_episode_numbers(self, path: Path) -> np.ndarray:
        batches = tables.read_batches(path, ["episode_index"])
        with reading(path):
            return np.concatenate([np.ravel(batch[0].to_pylist()) for batch in batches])

    def _places(self, episode: int) -> range:
        """Where an episode's rows lie in their file."""
        path, length = self.root / self._file(episode), self.lengths[episode]
        found = np.flatnonzero(self._episode_numbers(path) == episode).tolist()
        if len(found) != length or found[-1] - found[0] >= length:
            raise damaged(path, f"it lacks the {length} rows of episode {episode}, in one run")
        return range(found[0], found[0] + length)

    def _batches(self, episode: int, columns: list[str]) -> Iterator[Any]:
        return tables.read_batches(self.root / self._file(episode), columns, self._places(episode))

    def _read_pictures(self, episode: int, key: str) -> Iterator[np.ndarray]:
        if self._is_video(key):
            with self._open_video(episode, key) as footage:
                yield from (self._as_row(frame, key) for frame in footage.frames)
            return
        with reading(self.root / self._file(episode)):
            for batch in self._batches(episode, [key]):
                for data in tables.leaf(batch, (key, "bytes")).to_pylist():
                    yield arrays.decode_picture(data, self._pictures[key].shape)

    def _as_row(self, frame: Frame, key: str) -> np.ndarray:
        return frame.pixels[..., : self._pictures[key].shape[2]]

    @contextlib.contextmanager
    def _open_video(self, episode: int, key: str, precise: bool = False) -> Iterator[Footage]:
        """Opens the episode's own frames, each of which must lie at the time of its row."""
        path, start = self.root / self._file(episode, key), self._start(episode, key)
        size, slack = self._pictures[key].shape[:2], 0.5 / self.fps
        self._places(episode)

        def own(frames: Iterator[Frame]) -> Iterator[Frame]:
            frames = itertools.dropwhile(lambda frame: frame.time < start - slack, frames)
            for step in range(self.lengths[episode]):
                frame = next(frames, None)
                if frame is None or abs(frame.time - start - step / self.fps) > slack:
                    raise damaged(path, f"it lacks frame {step} of episode {episode}")
                if (found := frame.pixels.shape[:2]) != size:
                    raise damaged(path, f"its frames are {found}, and {INFO} says {size}")
                yield frame

        with open_video(path, precise=precise, start=start) as footage:
            footage.frames = own(footage.frames)
            yield footage


def _picture_shape(feature: Mapping[str, Any]) -> tuple[int, ...]:
    """(H, W, C), though some datasets list the channels first."""
    shape = tuple(feature["shape"])
    return (*shape[1:], shape[0]) if shape[0] <= 4 < shape[-1] else (*shape, 1)[:3]


def _is_depth(feature: Mapping[str, Any]) -> bool:
    notes = (feature.get("info") or {}) | (feature.get("video_info") or {})
    return any(notes.get(key) for key in ("is_depth_map", "video.is_depth_map"))
