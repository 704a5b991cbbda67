"""The replay: whole episodes in a ring, each row stored once, sampled as windows."""

from collections import deque
from pathlib import Path

import numpy as np

from allweather.core import files
from allweather.rollout.episodes import EpisodeFile, write_episodes
from allweather.rollout.runner import Columns

FORMAT = 1


class Replay:
    """Holds the newest episodes that fit in `capacity` rows."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._columns: Columns = {}
        # Rows are numbered from the start of the run. Row n lies at n % capacity.
        self._bounds = np.zeros((capacity, 2), np.int64)
        self._starts: deque[int] = deque()
        self._end = 0

    def __len__(self) -> int:
        return self._end - self._starts[0] if self._starts else 0

    def add(self, episode: Columns) -> None:
        """Stores an episode, and drops whole the old ones that it overwrites."""
        if not self._columns:
            self._columns = {
                name: np.empty((self.capacity, *column.shape[1:]), column.dtype)
                for name, column in episode.items()
            }
        start, self._end = self._end, self._end + len(episode["rewards"])
        assert self._end - start <= self.capacity
        slots = np.arange(start, self._end) % self.capacity
        for name, column in episode.items():
            self._columns[name][slots] = column
        self._bounds[slots] = start, self._end - 1
        self._starts.append(start)
        while len(self) > self.capacity:
            self._starts.popleft()

    def sample(self, rng: np.random.Generator, batch: int, before: int, after: int) -> Columns:
        """Returns (batch, before + 1 + after, ...) windows around rows drawn uniformly.

        A window repeats its episode's first or last row rather than leave the episode, and the
        column `valid` is False there. If `after` is not 0, at least one valid row follows.
        """
        rows = rng.integers(self._starts[0], self._end, batch)
        while after and (stuck := rows == self._bounds[rows % self.capacity, 1]).any():
            rows[stuck] = rng.integers(self._starts[0], self._end, stuck.sum())
        first, last = self._bounds[rows % self.capacity].T
        wanted = rows[:, None] + np.arange(-before, after + 1)
        held = wanted.clip(first[:, None], last[:, None])
        windows = {name: column[held % self.capacity] for name, column in self._columns.items()}
        return windows | {"valid": held == wanted}


class Shards:
    """The replay on disk: an episode file for each round, and a manifest of their rows."""

    def __init__(self, folder: Path, replay: Replay, rounds: int) -> None:
        """Fills `replay` with the first `rounds` rounds. Later ones are past the checkpoint."""
        self._folder, self._capacity = folder, replay.capacity
        self._manifest = folder / "manifest.json"
        self._rows: dict[int, int] = {}
        if rounds:
            manifest = files.read_json(self._manifest)
            files.check_format(self._manifest, manifest.get("format"), FORMAT)
            self._rows = {int(n): rows for n, rows in manifest["rows"].items() if int(n) < rounds}
        for number in self._rows:
            for episode in EpisodeFile(self._path(number)).read():
                replay.add(episode)

    def add(self, number: int, episodes: list[Columns]) -> None:
        """Stores the episodes of one round."""
        with write_episodes(self._path(number), {"round": number}) as add:
            for episode in episodes:
                add(episode)
        self._rows[number] = sum(len(episode["rewards"]) for episode in episodes)
        self._write_manifest()

    def prune(self) -> None:
        """Deletes the shards that have left the replay. Call it right after a checkpoint."""
        for number in list(self._rows):
            if sum(self._rows.values()) - self._rows[number] < self._capacity:
                break
            del self._rows[number]
            self._write_manifest()
            self._path(number).unlink()

    def _write_manifest(self) -> None:
        files.write_json(self._manifest, {"format": FORMAT, "rows": self._rows})

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:06d}.h5"
