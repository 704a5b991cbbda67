"""The replay on disk."""

from collections.abc import Iterator
from pathlib import Path

from allweather.core import files
from allweather.core.errors import InputError
from allweather.data.episodes import EpisodeFile, write_episodes
from allweather.rollout.runner import Columns

FORMAT = 1


class Shards:
    """Episode files, each named after its last round, and a manifest of their rows.

    Args:
        folder: Where they lie.
        capacity: The rows that the replay holds.
        rounds: How many rounds the checkpoint has seen. Later shards will be written again.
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

    def read(self) -> Iterator[Columns]:
        """Yields the episodes, oldest first."""
        for number in self._rows:
            yield from EpisodeFile(self._path(number)).read()

    def add(self, number: int, episodes: list[Columns]) -> None:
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
