"""Finding the cameras in an observation space, and reading and writing their frames."""

import copy
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from allweather.core.errors import InputError, check_choice
from allweather.media.frames import Size
from allweather.wrappers.layout import Layout, Range, readings

log = logging.getLogger(__name__)

Keys = tuple[str | int, ...]
Names = str | Sequence[str] | None
Axes = str | Mapping[str, str] | None
Ranges = Range | Mapping[str, Range] | None

_NOT_A_PICTURE = re.compile(r"depth|mask|segment|(?<![a-z])seg(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Camera:
    """One image in an observation.

    Attributes:
        name: Its keys joined by "/", or "" where it is the whole observation.
        keys: The way to it through nested dicts and tuples.

    >>> space = spaces.Dict(top=spaces.Box(0, 1, (3, 48, 64)), joints=spaces.Box(-1, 1, (7,)))
    >>> (camera,), obs = find_cameras(space), space.sample()
    >>> camera.name, camera.read(obs).shape
    ('top', (1, 48, 64, 3))
    """

    name: str
    keys: Keys
    layout: Layout

    @property
    def title(self) -> str:
        """What an error calls it."""
        return f"The camera {self.name!r}" if self.name else "The observation"

    def read(self, obs: Any) -> np.ndarray:
        """Returns this camera's frames in one observation, (T, H, W, 3) uint8, perhaps a view."""
        return self.layout.to_rgb(self.split(obs))

    def split(self, obs: Any) -> np.ndarray:
        """Returns its array in one observation as (T, H, W, C), if that agrees with the space."""
        try:
            array = self.get(obs)
        except (KeyError, IndexError, TypeError):
            raise InputError(
                f"{self.title} is in the observation space, but not in the observation. Correct "
                "the space."
            ) from None
        self.layout.check(array, self.title)
        return self.layout.split(array)

    def get(self, obs: Any) -> np.ndarray:
        """Returns this camera's array as it is, from one observation or from a batch."""
        for key in self.keys:
            obs = obs[key]
        return obs

    def put(self, array: np.ndarray, obs: Any, depth: int = 0) -> Any:
        """Undoes `get`, in a shallow copy of `obs`, which lies under the first `depth` keys."""
        if depth == len(self.keys):
            return array
        key = self.keys[depth]
        parts = dict(obs) if isinstance(obs, Mapping) else dict(enumerate(obs))
        parts[key] = self.put(array, obs[key], depth + 1)
        return with_parts(obs, list(parts.values()))


def with_parts(like: Any, parts: Sequence[Any]) -> Any:
    """Returns a dict, list or tuple of the same type and keys as `like`, which holds `parts`."""
    if isinstance(like, Mapping):
        result = copy.copy(like) if isinstance(like, dict) else {}
        result.update(zip(like, parts, strict=True))
        return result
    return like._make(parts) if hasattr(like, "_make") else type(like)(parts)


def frame_space(size: Size) -> spaces.Box:
    """The space of one (H, W, 3) uint8 frame."""
    return spaces.Box(0, 255, (*size, 3), np.uint8)


def find_cameras(
    space: spaces.Space,
    cameras: Names = None,
    layout: Axes = None,
    value_range: Ranges = None,
    stack: int = 1,
) -> list[Camera]:
    """Returns the cameras of a space. There are none if it holds nothing shaped like an image.

    Args:
        space: Of one observation, with no batch axis.
        cameras: Their names. The default is every entry that is plainly an image.
        layout: The axes, as in `Layout`: for all cameras, or by name.
        value_range: (black, white): for all cameras, or by name.
        stack: How many frames a wrapper is known to have stacked.
    """
    entries = {"/".join(map(str, keys)): (keys, leaf) for keys, leaf in _leaves(space)}
    named = [name for by in (layout, value_range) if isinstance(by, Mapping) for name in by]
    chosen = [cameras] if isinstance(cameras, str) else list(cameras or ())
    if "" in entries and any([*chosen, *named]):
        raise InputError(f"Only a Dict observation has named cameras; this one is {space}.")
    for name in (*chosen, *named):
        check_choice("camera", name, entries)
    if cameras is None:
        given = [""] if "" in entries and (layout or value_range is not None) else named
        chosen = _plain_images({name: leaf for name, (_, leaf) in entries.items()}, given)
    elif not chosen:
        raise InputError(f"`cameras` is empty. Leave it out, or choose from: {', '.join(entries)}.")

    found = []
    for name in dict.fromkeys(chosen):
        keys, leaf = entries[name]
        axes = layout.get(name) if isinstance(layout, Mapping) else layout
        values = value_range.get(name) if isinstance(value_range, Mapping) else value_range
        try:
            if not isinstance(leaf, spaces.Box):
                raise InputError(f"A camera's space must be a Box; got {leaf}.")
            found.append(Camera(name, keys, Layout.of(leaf, axes, values, stack)))
        except InputError as error:
            if not name:
                raise
            raise InputError(
                f"Camera {name!r}: {error} If it is no camera, list the others in `cameras=`."
            ) from None
    return found


def _plain_images(entries: dict[str, spaces.Space], given: list[str]) -> list[str]:
    """Leaves out what may be a depth map or a segmentation, going by its name and its values."""
    plain: list[str] = []
    ambiguous: list[str] = []
    for name, space in entries.items():
        if name in given:
            plain.append(name)
        elif isinstance(space, spaces.Box) and (found := readings(space.shape)):
            colour = any(lengths[3] == 3 for lengths in found.values())
            levels = space.dtype == np.uint8 and space.high.max() == 255
            is_picture = (colour or levels) and not _NOT_A_PICTURE.search(name.split("/")[-1])
            (plain if is_picture or not name else ambiguous).append(name)
    if ambiguous and not plain:
        raise InputError(
            f"No entry is plainly a camera: {', '.join(ambiguous)} may be depth or labels. "
            f"Choose with cameras={ambiguous}."
        )
    if unexplained := [name for name in ambiguous if not _NOT_A_PICTURE.search(name)]:
        message = "Left alone as depth or labels: %s. Pass `cameras=` to choose."
        log.warning(message, ", ".join(unexplained))
    return plain


def _leaves(space: spaces.Space, keys: Keys = ()) -> Iterator[tuple[Keys, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*keys, key))
    else:
        yield keys, space
