"""Finding the cameras in an observation space, and reading and writing their frames."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from allweather.core.errors import InputError, check_choice
from allweather.media.frames import Size
from allweather.wrappers.entries import choose_cameras, name_words
from allweather.wrappers.layout import Layout, Range

Names = str | Sequence[str] | None
Axes = str | Mapping[str, str] | None
Ranges = Range | Mapping[str, Range] | None


class Part(NamedTuple):
    """A view, or the colour channels, within an array.

    Attributes:
        axis: Counted from the last, so that it is the same in a batch.
        start: The first index on it.
        stop: Where the part ends, or None if it is one index and has no such axis.
    """

    axis: int
    start: int
    stop: int | None = None

    @property
    def where(self) -> tuple[Any, ...]:
        """The index that picks it."""
        along = self.start if self.stop is None else slice(self.start, self.stop)
        return ..., along, *[slice(None)] * (-1 - self.axis)

    def of(self, whole: Any) -> Any:
        """Picks it from an array, or from a Box."""
        if isinstance(whole, spaces.Box):
            dtype: Any = whole.dtype
            return spaces.Box(whole.low[self.where], whole.high[self.where], dtype=dtype)
        return whole[self.where]


Keys = tuple[str | int | Part, ...]


@dataclass(frozen=True)
class Camera:
    """One image in an observation.

    Attributes:
        name: Its keys joined by "/", or "" where it is the whole observation. The views in one
            array are numbered, as in "stereo/0".
        keys: The way to it through nested dicts and tuples, and then within an array.

    >>> space = spaces.Dict(top=spaces.Box(0, 1, (3, 48, 64)), joints=spaces.Box(-1, 1, (7,)))
    >>> (camera,), obs = find_cameras(space), space.sample()
    >>> camera.name, camera.read(obs).shape
    ('top', (1, 48, 64, 3))
    """

    name: str
    keys: Keys
    layout: Layout

    @property
    def entry_keys(self) -> tuple[str | int, ...]:
        """The way to the entry that holds it."""
        return tuple(key for key in self.keys if not isinstance(key, Part))

    @property
    def entry(self) -> str:
        """The name of the entry that holds it, which may hold other views too."""
        return "/".join(map(str, self.entry_keys))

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
            obs = key.of(obs) if isinstance(key, Part) else obs[key]
        return obs

    def put(self, array: np.ndarray, obs: Any, depth: int = 0) -> Any:
        """Undoes `get`, in a shallow copy of `obs`, which lies under the first `depth` keys."""
        if depth == len(self.keys):
            return array
        key = self.keys[depth]
        if isinstance(key, Part):
            whole = obs.copy()
            whole[key.where] = self.put(array, key.of(obs), depth + 1)
            return whole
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
        cameras: Their names. The default is every entry that is plainly a camera.
        layout: The axes, as in `Layout`, with V for views: for all cameras, or by name.
        value_range: (black, white): for all cameras, or by name.
        stack: How many frames a wrapper is known to have stacked.
    """
    entries = {"/".join(map(str, keys)): (keys, leaf) for keys, leaf in _leaves(space)}
    named = [name for by in (layout, value_range) if isinstance(by, Mapping) for name in by]
    chosen = [cameras] if isinstance(cameras, str) else list(cameras or ())
    # A view is chosen by its entry's name and its number.
    wanted = {name: name if name in entries else _entry_of_view(name, layout) for name in chosen}
    if "" in entries and any([*wanted.values(), *named]):
        raise InputError(f"Only a Dict observation has named cameras; this one is {space}.")
    for name in (*wanted.values(), *named):
        check_choice("camera", name, entries)
    if cameras is None:
        given = [""] if "" in entries and (layout or value_range is not None) else named
        leaves = {name: leaf for name, (_, leaf) in entries.items()}
        wanted = {name: name for name in choose_cameras(leaves, given)}
    elif not chosen:
        raise InputError(f"`cameras` is empty. Leave it out, or choose from: {', '.join(entries)}.")

    found: dict[str, Camera] = {}
    for name, entry in wanted.items():
        axes, values = for_camera(layout, entry), for_camera(value_range, entry)
        try:
            views = _cameras_in(entry, *entries[entry], axes, values, stack)
        except InputError as error:
            if not entry:
                raise
            raise InputError(
                f"Camera {entry!r}: {error} If it is no camera, list the others in `cameras=`."
            ) from None
        check_choice("camera", name, dict.fromkeys([entry, *(view.name for view in views)]))
        found |= {view.name: view for view in views if name in (entry, view.name)}
    return list(found.values())


def for_camera(value: Any, name: str) -> Any:
    """Picks from what is given either for all cameras, or as a dict by camera."""
    return value.get(name) if isinstance(value, Mapping) else value


def _entry_of_view(name: str, layout: Axes) -> str:
    entry, _, number = str(name).rpartition("/")
    return entry if number.isdigit() and "V" in str(for_camera(layout, entry)) else name


def _cameras_in(
    name: str, keys: Keys, space: Any, axes: str | None, values: Range | None, stack: int
) -> list[Camera]:
    """Cuts an entry into its views, and leaves out a fourth channel."""
    if not isinstance(space, spaces.Box):
        raise InputError(f"A camera's space must be a Box; got {space}.")
    if axes is None and re.search(r"\brgb ?[ad]\b", name_words(name)):
        axes = _with_four_channels(space.shape)
    letters = re.findall(r"\([TV]C\)|.", axes) if isinstance(axes, str) else []
    at = {letter: i - len(letters) for i, letter in enumerate(letters)}
    if len(at) != len(space.shape) or len(at) != len(letters):
        at = {}  # `Layout` infers the axes, or says what is wrong with them
    if "C" in at and space.shape[at["C"]] == 4:
        colour = Part(at["C"], 0, 3)
        keys, space = (*keys, colour), colour.of(space)
    if "V" in at:
        views = [Part(at["V"], i) for i in range(space.shape[at["V"]])]
    elif "(VC)" in at and space.shape[at["(VC)"]] % 3 == 0:
        views = [Part(at["(VC)"], i, i + 3) for i in range(0, space.shape[at["(VC)"]], 3)]
    else:
        return [Camera(name, keys, Layout.of(space, axes, values, stack))]
    axes = "".join(letters).replace("(VC)", "C").replace("V", "")
    return [
        Camera(f"{name}/{i}".lstrip("/"), (*keys, view), Layout.of(view.of(space), axes, values))
        for i, view in enumerate(views)
    ]


def _with_four_channels(shape: tuple[int, ...]) -> str | None:
    if len(shape) != 3 or 4 not in (shape[0], shape[-1]):
        return None
    return "HWC" if shape[-1] == 4 else "CHW"


def _leaves(space: spaces.Space, keys: Keys = ()) -> Iterator[tuple[Keys, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*keys, key))
    else:
        yield keys, space
