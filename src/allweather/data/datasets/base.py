"""What every kind of dataset offers: its episodes, its cameras, and a way to rewrite them."""

import abc
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from allweather.core import files
from allweather.core.errors import InputError
from allweather.media.recordings import FOLDER_FPS, Recording, digest
from allweather.wrappers.cameras import Camera, Part

# From a camera's stored array at one step to its replacement.
RowMap = Callable[[np.ndarray], np.ndarray]


class Track(NamedTuple):
    """What one camera saw in one episode. `file` holds it, and counts from the dataset's root."""

    episode: int
    camera: Camera
    length: int
    file: Path

    @property
    def name(self) -> str:
        return f"episode_{self.episode}/{self.camera.name or 'observations'}"


class Dataset(abc.ABC):
    """Episodes with cameras, in a folder or in one file.

    Attributes:
        path: That folder or file.
        lengths: The steps of each episode, by its number.
        fps: Steps a second.
    """

    kind: str
    fps = FOLDER_FPS
    has_timestamps = False

    def __init__(self, path: Path, cameras: Sequence[Camera], lengths: Mapping[int, int]) -> None:
        self.path = path
        self.lengths = {episode: length for episode, length in sorted(lengths.items()) if length}
        if not self.lengths:
            raise InputError(f"The {self.kind} dataset {path} holds no episode. Check the name.")
        self.cameras = cameras
        if not self.cameras:
            raise InputError(
                f"The {self.kind} dataset {path} holds no camera's frames. Give one that does."
            )
        for camera in self.cameras:
            if camera.layout.lengths[0] > 1:
                raise InputError(
                    f"{camera.title} in {path} holds several frames a step. Store single frames, "
                    "or list the other cameras with --cameras."
                )

    def describe(self) -> str:
        names = ", ".join(camera.name or "the observation" for camera in self.cameras)
        return f"Reading a {self.kind} dataset. Episodes: {len(self.lengths)}. Cameras: {names}."

    @abc.abstractmethod
    def track(self, episode: int, camera: Camera) -> Track:
        """Says where one camera's frames of an episode are."""

    @abc.abstractmethod
    def frames(self, track: Track) -> Iterator[np.ndarray]:
        """Yields (H, W, 3) uint8 frames."""

    @abc.abstractmethod
    def steps(self, episode: int) -> Iterator[Any]:
        """Yields each step as a policy is given it, with the dataset's own keys."""

    @property
    def root(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def tracks(self, episodes: Iterable[int] | None = None) -> list[Track]:
        """Those of some episodes, or of all."""
        chosen = self.lengths if episodes is None else episodes
        return [self.track(episode, camera) for episode in chosen for camera in self.cameras]

    def recordings(self, episodes: Sequence[int]) -> list[Recording]:
        """Their tracks as footage."""
        return [
            Recording(
                self.root / track.file,
                track.name,
                self.lengths[track.episode],
                track.camera.layout.size,
                self.fps,
                digest([self.hash, track.name]),
                decode=functools.partial(self.frames, track),
            )
            for track in self.tracks(episodes)
        ]

    def listing(self) -> list[Path]:
        """Its files, from the root. Hidden ones, such as git's, are no part of it."""
        if not self.path.is_dir():
            return [Path(self.path.name)]
        found = (path for _, _, paths in files.walk(self.path, strict=True) for path in paths)
        return sorted(path.relative_to(self.path) for path in found)

    @functools.cached_property
    def hash(self) -> str:
        return digest(files.file_hash(self.root / file) for file in self.listing())

    def find(self, name: str) -> Path:
        """Checks the name of a file that the metadata promises."""
        file = Path(os.path.normpath(name))
        if file.is_absolute() or ".." in file.parts:
            raise InputError(f"{self.path} names {name}, which lies outside it. Mend its metadata.")
        if not (self.root / file).is_file():
            raise InputError(
                f"{self.root / file} is missing from the dataset. Copy or download it again."
            )
        return file


class Rewritable(Dataset):
    """Each track is written as a part, in any order, and the parts of a file are then joined."""

    @abc.abstractmethod
    def rows(self, track: Track) -> Iterator[np.ndarray]:
        """Yields the track's `length` arrays, decoded, in the shape of its entry."""

    @abc.abstractmethod
    def write_part(self, track: Track, change: RowMap, part: Path, compact: bool) -> None:
        """Writes the track with each row changed, in order."""

    @abc.abstractmethod
    def join(self, parts: Mapping[Track, Path], target: Path) -> None:
        """Writes the file that these tracks share, with the parts in place of their frames."""

    def frames(self, track: Track) -> Iterator[np.ndarray]:
        camera = within_entry(track.camera)
        return (camera.read(row)[0] for row in self.rows(track))

    def part_suffix(self, track: Track) -> str:
        return ".h5"

    def update_metadata(
        self, root: Path, out: Path, histogram: Callable[[Track], np.ndarray], compact: bool
    ) -> None:
        """Corrects the copy under `root`, which is to be called `out`.

        `histogram` gives (3, 256): how often a track's new frames have each level.
        """


def within_entry(camera: Camera) -> Camera:
    """The same camera, for its entry alone in place of a whole observation."""
    parts = tuple(key for key in camera.keys if isinstance(key, Part))
    return dataclasses.replace(camera, keys=parts)


def with_frame(camera: Camera, frame: np.ndarray, obs: Any) -> Any:
    """Returns a shallow copy of `obs` in which the camera shows an (H, W, 3) uint8 frame."""
    layout = camera.layout
    return camera.put(layout.join(layout.from_rgb(frame[None], camera.split(obs))), obs)


def array_space(shape: Sequence[int], dtype: np.dtype) -> spaces.Space:
    """The space that a stored array is taken to have. Float pictures are from 0 to 1."""
    if dtype == np.uint8:
        return spaces.Box(0, 255, tuple(shape), np.uint8)
    is_colour = dtype.kind == "f" and len(shape) == 3 and 3 in (shape[0], shape[2])
    low, high = (0, 1) if is_colour else (-np.inf, np.inf)
    return spaces.Box(low, high, tuple(shape))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names a file that is not as its format says."""
    try:
        yield
    except InputError:
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        if files.is_full_disk(error):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        raise damaged(path, cause) from None


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged or incomplete ({cause}). Copy or download it again.")
