"""An episode file that is gathered in parts, so that a stopped collection can carry on."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from allweather.core.errors import InputError
from allweather.core.files import is_full_disk
from allweather.data.episodes import Column, EpisodeFile, join_episodes, write_episodes

# Less work than this is quicker done again than worth its room on a full disk.
_SECONDS_WORTH_KEEPING = 60

Views = list[Mapping[str, Column]]
"""An episode as each of its cameras saw it."""


@dataclass
class Counters:
    """What has been collected.

    Attributes:
        rows: The frames of all cameras.
        groups: The episode of each stored view.
    """

    episodes: int = 0
    rows: int = 0
    seconds: float = 0.0
    groups: list[int] = field(default_factory=list)

    def add(self, lengths: list[int]) -> None:
        """Counts an episode, by the rows of each of its views."""
        self.groups += [self.episodes] * len(lengths)
        self.episodes += 1
        self.rows += sum(lengths)


class Parts:
    """The parts in `folder` that were made under `key`. Those of other keys are left alone."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder = folder
        self.counters = Counters()
        self.paths: list[Path] = []
        self._key = key
        with contextlib.suppress(InputError):  # it goes on from the first missing or damaged one
            while True:
                part = EpisodeFile(self._next_path())
                lengths = iter(part.lengths)
                for views in part.header["views"]:
                    self.counters.add([next(lengths) for _ in range(views)])
                self.counters.seconds = part.header["seconds"]
                self.paths.append(part.path)
        self._started = time.monotonic() - self.counters.seconds

    @contextlib.contextmanager
    def adding(self) -> Iterator[Callable[[Views], None]]:
        """Yields a function that adds an episode to a new part, which is kept if the block ends."""
        header: dict[str, Any] = {"views": []}
        with write_episodes(self._next_path(), header) as add_view:

            def add(views: Views) -> None:
                for view in views:
                    add_view(view)
                header["views"].append(len(views))
                self.counters.add([view["rewards"].shape[0] for view in views])
                header["seconds"] = self.counters.seconds = time.monotonic() - self._started

            yield add
        self.paths.append(self._next_path())

    def join(self, path: Path, header: Mapping[str, Any]) -> None:
        """Writes the whole file, and then deletes the parts of every key."""
        join_episodes(path, header, self.paths)
        shutil.rmtree(self.folder)

    def _next_path(self) -> Path:
        return self.folder / f"{self._key}-{len(self.paths):06d}.part"


@contextlib.contextmanager
def open_parts(path: Path, key: str) -> Iterator[Parts]:
    """Opens the parts of a file whose lock the caller holds, in a hidden folder beside it.

    Args:
        path: The file.
        key: A hash of all that its episodes depend on.
    """
    folder = path.with_name(f".{path.name}.parts")
    parts = Parts(folder, key)
    try:
        folder.mkdir(exist_ok=True)
        yield parts
    except BaseException as error:
        if is_full_disk(error) and parts.counters.seconds < _SECONDS_WORTH_KEEPING:
            while parts.paths:
                parts.paths.pop().unlink()
        if parts.paths:
            error.add_note(f"Finished episodes are in {folder}; the same command carries on.")
        with contextlib.suppress(OSError):  # it holds parts
            folder.rmdir()
        raise
