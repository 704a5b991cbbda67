"""The replay: whole episodes in a ring, each row stored once, sampled as windows."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from allweather.agents.samplers import Sampler
from allweather.compute.tensor_file import Pieces
from allweather.core import files
from allweather.core.errors import InputError
from allweather.data.episodes import EpisodeFile, write_episodes
from allweather.rollout import runner

Columns = dict[str, Tensor]
FORMAT = 1


class Replay:
    """Holds the newest episodes that fit in `capacity` rows, on `device`.

    Rows are chosen on the host and gathered on the device, so sampling never waits for a GPU.
    `claim` bytes are held there until the first episode shows the columns, which then take them.
    """

    def __init__(self, capacity: int, device: torch.device | str = "cpu", claim: int = 0) -> None:
        self.capacity = capacity
        self.device = torch.device(device)
        self._claim: Tensor | None = torch.empty(claim, dtype=torch.uint8, device=self.device)
        self._columns: Columns = {}
        # Rows are numbered from the start of the run. Row n lies at n % capacity.
        self._bounds = np.zeros((capacity, 2), np.int64)
        self._starts: deque[int] = deque()
        self._end = self._served = 0
        self._last_sequences = np.zeros((0, 0), np.int64)

    def __len__(self) -> int:
        return self._end - self._starts[0] if self._starts else 0

    def add(self, episode: Mapping[str, np.ndarray | Tensor]) -> None:
        """Stores an episode, and drops whole the old ones that it overwrites."""
        start = self._end
        self._end = self._end + len(episode["rewards"])
        assert self._end - start <= self.capacity
        rows = np.arange(start, self._end)
        self._write(rows, {name: torch.as_tensor(column) for name, column in episode.items()})
        self._bounds[rows % self.capacity] = start, self._end - 1
        self._starts.append(start)
        while len(self) > self.capacity:
            self._starts.popleft()

    def windows(self, rng: np.random.Generator, batch_size: int, sampler: Sampler) -> Columns:
        """Draws a `Sampler`'s windows. If its `after` is not 0, at least one valid row follows."""
        rows = rng.integers(self._starts[0], self._end, batch_size)
        while sampler.after and (stuck := rows == self._bounds[rows % self.capacity, 1]).any():
            rows[stuck] = rng.integers(self._starts[0], self._end, stuck.sum())
        first, last = self._bounds[rows % self.capacity].T
        if sampler.inside:
            rows = rng.integers(first, np.maximum(last - sampler.after, first), endpoint=True)
        wanted = rows[:, None] + np.arange(-sampler.before, sampler.after + 1)
        held = wanted.clip(first[:, None], last[:, None])
        return self._read(held) | {"valid": self._send(held == wanted)}

    def sequences(self, rng: np.random.Generator, batch_size: int, length: int) -> Columns:
        """Returns (batch_size, length, ...) runs of rows, with the columns `first` and `last`.

        They may cross episodes. Runs that have never been served come first, each starting on the
        last row of the one before; the rest are drawn uniformly.
        """
        starts = rng.integers(self._starts[0], self._end - length + 1, batch_size)
        self._served = max(self._served, self._starts[0])
        fresh = np.arange(self._served, self._end - length + 1, length - 1)[:batch_size]
        starts[: len(fresh)] = fresh
        self._served += len(fresh) * (length - 1)
        rows = self._last_sequences = starts[:, None] + np.arange(length)
        ends = self._send(self._bounds[rows % self.capacity] == rows[..., None])
        return self._read(rows) | {"first": ends[..., 0], "last": ends[..., 1]}

    def write_back(self, columns: Columns) -> None:
        """Overwrites all rows but the first of the last `sequences`."""
        # Where sequences overlap, which value is written would otherwise be a race.
        rows, places = np.unique(self._last_sequences[:, 1:], return_index=True)
        chosen = self._send(places)
        flat = {name: column.flatten(0, 1).to(self.device) for name, column in columns.items()}
        self._write(rows, {name: column[chosen] for name, column in flat.items()})

    def state(self, latents: Sequence[str]) -> dict[str, Pieces]:
        """Returns what the stored episodes lack: views of the `latents`, and what is fresh."""
        start = (self._end - len(self)) % self.capacity
        end = start + len(self)
        wrapped = max(end - self.capacity, 0)
        columns = {n: (self._columns[n][start:end], self._columns[n][:wrapped]) for n in latents}
        return columns | {"unserved": torch.tensor(min(self._end - self._served, len(self)))}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Undoes `state`, once the same episodes have been added."""
        columns = dict(state)
        self._served = self._end - int(columns.pop("unserved", 0))
        self._write(np.arange(self._end - len(self), self._end), columns)

    def _read(self, rows: np.ndarray) -> Columns:
        slots = self._send(rows.ravel() % self.capacity)
        return {
            name: column.index_select(0, slots).unflatten(0, rows.shape)
            for name, column in self._columns.items()
        }

    def _write(self, rows: np.ndarray, columns: Columns) -> None:
        slots = self._send(rows % self.capacity)
        self._claim = None  # PyTorch's allocator keeps the block, and serves the columns from it
        for name, column in columns.items():
            if name not in self._columns:
                shape = self.capacity, *column.shape[1:]
                self._columns[name] = torch.empty(shape, dtype=column.dtype, device=self.device)
            self._columns[name].index_copy_(0, slots, column.to(self.device))

    def _send(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor


class Shards:
    """The replay on disk: episode files, each named after its last round, and a manifest.

    The replay holds `capacity` rows. Shards after the checkpoint's `rounds` will be written again.
    """

    def __init__(self, folder: Path, capacity: int, rounds: int) -> None:
        self._folder = folder
        self._capacity = capacity
        self._manifest = folder / "manifest.json"
        self._rows: dict[int, int] = {}
        if rounds:
            if not self._manifest.exists():
                raise InputError(
                    f"The replay in {folder} is gone, so this run cannot carry on. Restore it, or "
                    "choose another output folder."
                )
            manifest = files.read_json(self._manifest)
            files.check_format(self._manifest, manifest.get("format"), FORMAT)
            self._rows = {int(n): rows for n, rows in manifest["rows"].items() if int(n) < rounds}

    def read(self) -> Iterator[runner.Columns]:
        """Yields the episodes, oldest first."""
        for number in self._rows:
            yield from EpisodeFile(self._path(number)).read()

    def add(self, number: int, episodes: list[runner.Columns]) -> None:
        """Stores the episodes since the last shard, up to those of the numbered round."""
        with write_episodes(self._path(number), {"round": number}) as add:
            for episode in episodes:
                add(episode)
        self._rows[number] = sum(len(episode["rewards"]) for episode in episodes)
        self._write_manifest()

    def prune(self) -> None:
        """Deletes the shards that have left the replay. Call it right after a checkpoint."""
        total = sum(self._rows.values())
        for number, rows in list(self._rows.items()):
            if (total := total - rows) >= self._capacity:
                del self._rows[number]
        self._write_manifest()
        kept = set(map(self._path, self._rows))
        for path in set(self._folder.glob("[0-9]*.h5")) - kept:
            path.unlink()

    def _write_manifest(self) -> None:
        files.write_json(self._manifest, {"format": FORMAT, "rows": self._rows})

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:06d}.h5"
