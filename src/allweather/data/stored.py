"""Stored episodes, as an agent or a probe reads them."""

from collections.abc import Iterator
from pathlib import Path

from allweather.core.errors import InputError
from allweather.core.files import StrPath, file_hash
from allweather.data.episodes import EpisodeFile
from allweather.media.frames import Size, resize_frames, resize_masks
from allweather.rollout.runner import Columns

_NEEDED = ("frames", "actions", "rewards", "terminated")
_OPTIONAL = ("masks", "states", "distractors", "backgrounds", "audit_mode")


class StoredEpisodes:
    """A file of `collect`. Its frames are those under its suite, if it was collected with one.

    Attributes:
        suite: What corrupted its frames.
        split: The share of the backgrounds that it shows, if any.
        repeat: Env steps to an agent step.
        lengths: The rows of each episode, of which `rows` is the sum.
    """

    def __init__(self, path: StrPath, task: str | None) -> None:
        self.path, self._file = Path(path), EpisodeFile(Path(path))
        header = self._file.header
        if "action_repeat" not in header or not set(_NEEDED) <= self._file.shapes.keys():
            raise InputError(
                f"{path} holds no episodes of a registered task, with their actions and rewards. "
                "`allweather collect` makes such a file."
            )
        if header["task"] != task:
            raise InputError(f"{path} holds episodes of {header['task']}, not of {task}.")
        self.suite = header.get("tuples") or "clean"
        self.split: str | None = header.get("split")
        self.repeat: int = header["action_repeat"]
        self.hash = file_hash(self.path)
        self.lengths, self.rows = self._file.lengths, sum(self._file.lengths)

    def read(self, size: Size) -> Iterator[Columns]:
        """Yields each episode, with its frames and masks scaled to `size`."""
        shown = "degraded" if "degraded" in self._file.shapes else "frames"
        names = [shown, *_NEEDED[1:], *(name for name in _OPTIONAL if name in self._file.shapes)]
        for episode in self._file.read(names):
            episode["frames"] = resize_frames(episode.pop(shown), size)
            if "masks" in episode:
                episode["masks"] = resize_masks(episode["masks"], size)
            yield episode
