"""Minari's datasets: `data/metadata.json`, beside one HDF5 file or a table for each episode."""

import abc
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from allweather.core import files
from allweather.core.errors import InputError
from allweather.data.datasets import arrays, tables
from allweather.data.datasets.base import Rewritable, RowMap, Track, damaged, reading
from allweather.wrappers.cameras import Camera, Names, find_cameras

METADATA = Path("data/metadata.json")
MAIN_FILE = "data/main_data.hdf5"

Keys = tuple[str | int, ...]  # the way to an entry through Dicts and Tuples


def open_minari(path: Path, cameras: Names = None) -> "Minari":
    metadata = files.read_json(path / METADATA)
    formats: dict[str, type[MinariHdf5 | MinariTables]]
    formats = {"hdf5": MinariHdf5, "arrow": MinariTables, "parquet": MinariTables}
    if (found := metadata.get("data_format", "hdf5")) not in formats:
        raise InputError(
            f"{path / METADATA} has the data_format {found!r}. Convert it to one of "
            f"{', '.join(formats)}."
        )
    return formats[found](path, metadata, cameras)


class Minari(Rewritable):
    """An episode of N actions has N + 1 observations, and each of those is a step here."""

    kind = "Minari"

    def __init__(self, path: Path, metadata: Mapping[str, Any], cameras: Names) -> None:
        self.path = path
        with reading(path / METADATA):
            self._space = _space(json.loads(metadata["observation_space"]))
            lengths = {number: self._length(number) for number in range(metadata["total_episodes"])}
        super().__init__(path, find_cameras(self._space, cameras), lengths)

    @abc.abstractmethod
    def _length(self, episode: int) -> int: ...

    @abc.abstractmethod
    def _file(self, episode: int) -> Path: ...

    @abc.abstractmethod
    def _stored(self, episode: int, keys: Keys) -> Iterator[Any]:
        """Yields an entry's rows as they are stored."""

    def track(self, episode: int, camera: Camera) -> Track:
        return Track(episode, camera, self.lengths[episode], self._file(episode))

    def rows(self, track: Track) -> Iterator[np.ndarray]:
        return self._read(track.episode, track.camera.entry_keys)

    def steps(self, episode: int) -> Iterator[Any]:
        return self._read(episode, ())

    def write_part(self, track: Track, change: RowMap, part: Path, compact: bool) -> None:
        keys = track.camera.entry_keys
        rows: Iterator[np.ndarray] = map(change, self.rows(track))
        if self._is_encoded(next(self._stored(track.episode, keys)), self._entry(keys)):
            rows = (arrays.encode_picture(row, "JPEG") for row in rows)
        arrays.write_columns(part, rows, {_hdf5_name(track.episode, keys): range(track.length)})

    def update_metadata(
        self, root: Path, out: Path, histogram: Callable[[Track], np.ndarray], compact: bool
    ) -> None:
        metadata = files.read_json(self.path / METADATA)
        if "dataset_id" in metadata:  # Minari finds a dataset by an id that is its path
            namespace = metadata["dataset_id"].rpartition("/")[0]
            is_within = namespace and out.absolute().parent.match(namespace)
            metadata["dataset_id"] = f"{namespace}/{out.name}" if is_within else out.name
        if "dataset_size" in metadata:
            size = sum(path.stat().st_size for path in (root / "data").rglob("*") if path.is_file())
            metadata["dataset_size"] = round(size / 1e6, 1)
        files.write_text(root / METADATA, files.to_json(metadata))

    def _entry(self, keys: Keys) -> Any:
        space: Any = self._space
        for key in keys:
            space = space[key]
        return space

    def _read(self, episode: int, keys: Keys) -> Iterator[Any]:
        space, path = self._entry(keys), self.root / self._file(episode)
        with reading(path):
            if isinstance(space, spaces.Dict | spaces.Tuple):
                names = list(space) if isinstance(space, spaces.Dict) else range(len(space))
                parts = zip(*(self._read(episode, (*keys, name)) for name in names), strict=True)
                for values in parts:
                    is_dict = isinstance(space, spaces.Dict)
                    yield dict(zip(names, values, strict=True)) if is_dict else values
                return
            count = 0
            for row in self._stored(episode, keys):
                count += 1
                if self._is_encoded(row, space):
                    yield arrays.decode_picture(row, space.shape)
                elif isinstance(space, spaces.Box):
                    yield np.reshape(row, space.shape)
                else:
                    yield row.decode() if isinstance(row, bytes) else row
            if count != self.lengths[episode]:
                raise damaged(path, f"episode {episode} has {count} observations")

    def _is_encoded(self, row: Any, space: spaces.Space) -> bool:
        """Older files hold raw pictures, and do not say so."""
        if not isinstance(space, spaces.Box) or len(space.shape) < 2:
            return False
        return isinstance(row, bytes) or (row.ndim == 1 and len(row) != math.prod(space.shape))


class MinariHdf5(Minari):
    def join(self, parts: Mapping[Track, Path], target: Path) -> None:
        arrays.copy_replacing(self.root / MAIN_FILE, target, parts.values())

    def _length(self, episode: int) -> int:
        with arrays.opened(self.root / self._file(episode)) as file:
            return len(file[f"episode_{episode}/rewards"]) + 1

    def _file(self, episode: int) -> Path:
        return self.find(MAIN_FILE)

    def _stored(self, episode: int, keys: Keys) -> Iterator[Any]:
        name = _hdf5_name(episode, keys)
        return arrays.stored_rows(self.root / MAIN_FILE, name, range(self.lengths[episode]))


class MinariTables(Minari):
    def join(self, parts: Mapping[Track, Path], target: Path) -> None:
        def changes(batch: Any, start: int) -> dict[tables.Keys, Any]:
            found: dict[tables.Keys, Any] = {}
            for track, part in parts.items():
                keys = track.camera.entry_keys
                name, places = _hdf5_name(track.episode, keys), range(start, start + len(batch))
                rows = arrays.stored_rows(part, name, places)
                found[_fields(keys)] = [r.tobytes() if r.ndim == 1 else r.ravel() for r in rows]
            return found

        tables.rewrite(self.root / next(iter(parts)).file, target, changes)

    def _length(self, episode: int) -> int:
        return sum(map(len, tables.read_batches(self.root / self._file(episode), ["rewards"])))

    def _file(self, episode: int) -> Path:
        is_parquet = (self.root / f"data/{episode}/part-0.parquet").exists()
        return self.find(f"data/{episode}/part-0.{'parquet' if is_parquet else 'arrow'}")

    def _stored(self, episode: int, keys: Keys) -> Iterator[Any]:
        for batch in tables.read_batches(self.root / self._file(episode), ["observations"]):
            yield from map(tables.to_numpy, tables.leaf(batch, _fields(keys)))


def _space(described: Mapping[str, Any]) -> spaces.Space:
    """Only Boxes can be cameras, so any other leaf becomes a bare Space."""
    if described["type"] == "Dict":
        return spaces.Dict({key: _space(part) for key, part in described["subspaces"].items()})
    if described["type"] == "Tuple":
        return spaces.Tuple(map(_space, described["subspaces"]))
    if described["type"] != "Box":
        return spaces.Space()
    low, high = (np.array(described[end], described["dtype"]) for end in ("low", "high"))
    return spaces.Box(low, high, tuple(described["shape"]), described["dtype"])


def _fields(keys: Keys) -> tuple[str, ...]:
    return "observations", *map(str, keys)


def _hdf5_name(episode: int, keys: Keys) -> str:
    names = (f"_index_{key}" if isinstance(key, int) else key for key in keys)
    return "/".join([f"episode_{episode}/observations", *names])
