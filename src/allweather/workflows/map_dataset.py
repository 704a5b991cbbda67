"""Mapping a function over the cameras of a robot dataset, into a whole dataset of the same kind.

The copy grows in a hidden folder beside the output, and takes the output's name once it is whole.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from allweather.core import files, interrupts
from allweather.core.errors import InputError
from allweather.core.machine import cpu_cores
from allweather.core.progress import Progress, progress
from allweather.data.datasets.base import Rewritable, Track, with_frame, within_entry
from allweather.data.datasets.find import HDF5_SUFFIXES
from allweather.media.video import VIDEO_SUFFIXES
from allweather.workflows.file_plan import record_path
from allweather.workflows.map_files import FRAME_HASH, FrameMap, Outcome
from allweather.workflows.records import FORMAT, read_first_row

RECORD = "allweather.jsonl"
MAX_THREADS = 16


@dataclasses.dataclass
class DatasetMapper:
    """Writes a copy of a dataset with every camera's frames replaced, and a record of them.

    Attributes:
        make_map: Returns the function for one track, given its name.
        settings: What decides the result. A copy that agrees with it is kept, or carried on.
        in_parallel: Whether several of those functions may run at once.
    """

    dataset: Rewritable
    out: Path
    make_map: Callable[[str], FrameMap]
    settings: Mapping[str, Any]
    compact: bool = False
    overwrite: bool = False
    in_parallel: bool = True

    def __post_init__(self) -> None:
        source = self.dataset.path
        self._is_folder = source.is_dir()
        real, out = (Path(os.path.realpath(path)) for path in (source, self.out))
        if out.is_relative_to(real) or real.is_relative_to(out):
            raise InputError(
                f"The output, {self.out}, overlaps the dataset, {source}, which is never replaced. "
                "Choose a place outside it."
            )
        suffix = self.out.suffix.lower()
        if (
            suffix in (*HDF5_SUFFIXES, *VIDEO_SUFFIXES)
            if self._is_folder
            else suffix not in HDF5_SUFFIXES
        ):
            form = "a folder" if self._is_folder else "a file that ends in .hdf5"
            raise InputError(f"A {self.dataset.kind} dataset is {form}; got {self.out}.")
        self._target = out
        self._work = out.with_name(f".{out.name}.unfinished")
        self._root = self._work / "dataset"
        self._stop = threading.Event()

    def run(self) -> Outcome:
        with files.locked(self._target):
            self._shared = shared = {
                **self.settings,
                "cameras": [camera.name for camera in self.dataset.cameras],
                "frames_a_second": self.dataset.fps,
                "compact": self.compact,
                "source_hash": self.dataset.hash,
            }
            if self._is_done():
                return Outcome(kept=[self.out])
            if not self._agrees(self._work / "settings.jsonl"):
                shutil.rmtree(self._work, ignore_errors=True)
                first = self._first_fields() | shared
                files.write_rows(self._work / "settings.jsonl", [{"format": FORMAT, **first}])
            try:
                self._write()
            except KeyboardInterrupt as interrupt:
                interrupt.add_note("To carry on, run the same command again.")
                raise
            except Exception:
                shutil.rmtree(self._work, ignore_errors=True)
                raise
            self._publish()
        return Outcome([self.out], frames=sum(track.length for track in self.dataset.tracks()))

    def _is_done(self) -> bool:
        """Says whether an earlier run wrote the output. Raises if anything else is in the way."""
        out, record = self._target, self._record(self._target)
        if not out.exists() or (self._is_folder and out.is_dir() and not any(out.iterdir())):
            return False
        if self._is_folder and read_first_row(record) is None:
            raise InputError(
                f"{self.out} exists, and is no dataset that allweather wrote. Choose another name."
            )
        if not self.overwrite and self._agrees(record):
            shutil.rmtree(self._work, ignore_errors=True)
            return True
        if not self._is_folder:
            files.check_replaceable(self.out, self.overwrite)
        elif not self.overwrite:
            raise InputError(
                f"{self.out} exists, and was made from other input or with other settings. Choose "
                "another name, or pass --overwrite."
            )
        return False

    def _agrees(self, record: Path) -> bool:
        row = read_first_row(record)
        if row is None or any(row.get(key) != value for key, value in self._shared.items()):
            return False
        return row.get(FRAME_HASH) == self._first_fields().get(FRAME_HASH)

    def _first_fields(self) -> dict[str, Any]:
        """Plays the first frame, which tells of a file that a user's code has read."""
        track = self.dataset.tracks()[0]
        frame = next(self.dataset.frames(track))
        return {"frame": 0, **self.make_map(track.name)(frame, 1 / self.dataset.fps)[1]}

    def _record(self, dataset: Path) -> Path:
        return dataset / RECORD if self._is_folder else record_path(dataset)

    def _write(self) -> None:
        dataset, tracks = self.dataset, self.dataset.tracks()
        self._numbers = {track: number for number, track in enumerate(tracks)}
        by_file = collections.defaultdict(list)
        for track in tracks:
            by_file[track.file].append(track)
        left = {file: some for file, some in by_file.items() if not (self._root / file).exists()}
        waiting = [*itertools.chain(*left.values())]
        total = sum(track.length for track in tracks)
        done = total - sum(track.length for track in waiting)
        with progress(dataset.path.name, total, done) as bar, self._written(waiting, bar) as made:
            for file, some in left.items():
                parts = {track: next(made) for track in some}
                with files.replacing(self._root / file) as scratch:
                    dataset.join(parts, scratch)
                for part in parts.values():
                    part.unlink()
        for file in set(dataset.listing()) - {*by_file, Path(RECORD)}:
            with files.replacing(self._root / file) as scratch:
                shutil.copyfile(dataset.root / file, scratch)
        dataset.update_metadata(self._root, self.out, self._histogram, self.compact)
        with files.replacing(self._root / RECORD) as scratch, scratch.open("wb") as record:
            for track in tracks:
                record.write(self._beside(track, ".jsonl").read_bytes())

    @contextlib.contextmanager
    def _written(self, tracks: Sequence[Track], bar: Progress) -> Iterator[Iterator[Path]]:
        """Yields the tracks' parts in order. Codecs and PyTorch leave other threads free to run."""
        count = min(cpu_cores(), len(tracks), MAX_THREADS) if self.in_parallel else 1
        if count <= 1:
            yield (self._write_part(track, bar) for track in tracks)
            return
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        pool = concurrent.futures.ThreadPoolExecutor(count)
        try:
            yield pool.map(self._write_part, tracks, itertools.repeat(bar))
        finally:
            self._stop.set()
            pool.shutdown(cancel_futures=True)
            self._stop.clear()
            torch.set_num_threads(threads)

    def _write_part(self, track: Track, bar: Progress) -> Path:
        dataset, camera = self.dataset, within_entry(track.camera)
        part = self._beside(track, dataset.part_suffix(track))
        if part.exists():
            bar.advance(track.length)
            return part
        function, histogram, steps = (
            self.make_map(track.name),
            np.zeros(768, int),
            itertools.count(),
        )
        names = {"format": FORMAT, "episode": track.episode, "camera": track.camera.name}

        def change(row: np.ndarray) -> np.ndarray:
            if self._stop.is_set():
                raise concurrent.futures.CancelledError
            frame, fields = function(camera.read(row)[0], 1 / dataset.fps)
            row, step = with_frame(camera, frame, row), next(steps)
            histogram[:] += Image.fromarray(camera.read(row)[0]).histogram()
            place = {"frame": step, "time": round(step / dataset.fps, 6)}
            record.write(files.to_json({**names, **place, **fields, **self._shared}) + "\n")
            bar.advance()
            return row

        with files.replacing(part) as scratch:
            with self._beside(track, ".jsonl").open("w", encoding="utf-8") as record:
                dataset.write_part(track, change, scratch, self.compact)
            self._beside(track, ".levels").write_bytes(histogram.tobytes())
        return part

    def _beside(self, track: Track, suffix: str) -> Path:
        return self._work / "parts" / f"{self._numbers[track]}{suffix}"

    def _histogram(self, track: Track) -> np.ndarray:
        return np.fromfile(self._beside(track, ".levels"), int).reshape(3, 256)

    def _publish(self) -> None:
        """After a kill between these renames, the same command finishes them."""
        out, old = self._target, self._work / "old"
        shutil.rmtree(old, ignore_errors=True)
        with interrupts.deferred():
            interrupts.check()
            if out.exists():
                out.replace(old)
            if self._is_folder:
                self._root.rename(out)
            else:
                (self._root / RECORD).replace(record_path(out))
                (self._root / self.dataset.path.name).rename(out)
            (self._work / "settings.jsonl").unlink()
        shutil.rmtree(self._work)
