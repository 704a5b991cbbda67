"""What `Corrupt`, `Adapt` and the runner share: a step that changes an observation's frames."""

import abc
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from allweather.media.frames import MIN_SIDE
from allweather.wrappers.cameras import Camera, with_parts
from allweather.wrappers.layout import readings
from allweather.wrappers.stacks import Slot, StackMemory

Info = dict[str, Any]


@dataclass(slots=True)
class Sample:
    """One observation of one member of a batch, on its way through transforms.

    Attributes:
        member: Its index in the batch.
        obs: The observation, which a transform replaces.
        info: The environment's, which is only read.
        is_first: Whether an episode starts here.
        seed: What that episode was reset with.
        frames: By camera, the frames that are new, (N, H, W, 3) uint8, which `apply` replaces.
        places: By camera, where those lie in its stack.
        added: What transforms add to `info`.
    """

    member: int
    obs: Any
    info: Info
    is_first: bool = False
    seed: int | None = None
    frames: dict[str, np.ndarray] = field(default_factory=dict)
    places: dict[str, list[int]] = field(default_factory=dict)
    added: Info = field(default_factory=dict)

    @property
    def follows_reset(self) -> bool:
        """Whether `reset` gave it: as an episode's first, or after a lost life in a scored game."""
        return self.is_first or self.info.get("restarted") is True


Transform = Callable[[Sequence[Sample]], None]


class FrameTransform(abc.ABC):
    """Takes the new frames out of observations, has `apply` work on them, and puts them back."""

    def __init__(self, cameras: Sequence[Camera]) -> None:
        self.cameras = list(cameras)
        self.keyed = len(cameras) > 1  # whether its entries in `info` are dicts by camera
        self._stacks: dict[tuple[int, str], StackMemory] = {}
        # By member and camera: the newest frame, and what it became.
        self._newest: dict[int, dict[str, tuple[np.ndarray, ...]]] = defaultdict(dict)

    @abc.abstractmethod
    def apply(self, samples: Sequence[Sample]) -> None:
        """Replaces each sample's `frames` with new arrays. An episode has one at most."""

    def __call__(self, samples: Sequence[Sample]) -> None:
        """Replaces each sample's `obs`, and fills its `added`. No array is changed in place."""
        taken = [(s, camera, *self._take(s, camera)) for s in samples for camera in self.cameras]
        self.apply(samples)
        for sample, camera, parts, frames, slots in taken:
            changed = sample.frames[camera.name]
            self._newest[sample.member][camera.name] = frames[-1], changed[-1].copy()
            parts = camera.layout.from_rgb(changed, parts)
            if slots:
                for place, part in zip(sample.places[camera.name], parts, strict=True):
                    slots[place].seen = part
                parts = np.array([slot.seen for slot in slots])
            sample.obs = camera.put(camera.layout.join(parts), sample.obs)

    def as_seen(self, member: int, picture: Any) -> Any:
        """Returns what became of a rendered picture if it is a camera's newest frame.

        Any other (H, W, 3) uint8 picture is left to `show`.
        """
        newest = list(self._newest[member].values())
        if not newest or not isinstance(picture, np.ndarray):
            return picture
        for frame, seen in newest:
            if np.array_equal(picture, frame):
                return seen.copy()
        if (
            picture.shape[2:] != (3,)
            or picture.dtype != np.uint8
            or min(picture.shape[:2]) < MIN_SIDE
        ):
            return picture
        return self.show(member, picture, newest[0][1])

    def show(self, member: int, picture: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """Changes a rendered picture as the first camera's newest frame was changed into `seen`."""
        return picture

    def report(self, sample: Sample, camera: str, entries: Info) -> None:
        """Adds one camera's entries to `info`, beside those that it has for other cameras."""
        for key, value in entries.items():
            if isinstance(inner := sample.info.get(key), dict):
                sample.added.setdefault(key, dict(inner))[camera] = value
            elif self.keyed:
                sample.added.setdefault(key, {})[camera] = value
            else:
                sample.added[key] = value

    def _take(self, sample: Sample, camera: Camera) -> tuple[np.ndarray, np.ndarray, list[Slot]]:
        parts = camera.split(sample.obs)
        slots: list[Slot] = []
        places = [0]
        if len(parts) > 1:
            key = sample.member, camera.name
            memory = self._stacks.setdefault(key, StackMemory(camera.layout))
            slots, places = memory.match(parts, sample.follows_reset)
            parts = parts[places]
        frames = camera.layout.to_rgb(parts)
        sample.frames[camera.name] = frames
        sample.places[camera.name] = places
        return parts, frames, slots


def stack_size(has_attr: Callable[[str], bool], get_attr: Callable[[str], Any]) -> int:
    """Returns how many images a FrameStackObservation among an environment's wrappers stacks.

    It goes by attributes, which can be asked of a worker process too. With no such wrapper, or
    one that stacks only states, the answer is 1.
    """
    found = has_attr("stack_size") and has_attr("padding_value")
    return get_attr("stack_size") if found and _holds_image(get_attr("padding_value")) else 1


def _holds_image(obs: Any) -> bool:
    if isinstance(obs, dict | tuple):
        return any(map(_holds_image, obs.values() if isinstance(obs, dict) else obs))
    return bool(readings(np.shape(obs)))


class _Column(np.ndarray):
    """A batch of entries that are not arrays of one shape and dtype, which remembers them."""

    members: Sequence[Any] | None = None


def stack(members: Sequence[Any]) -> Any:
    """Joins observations into one of the same form, with a batch axis on each array.

    Numbers and text become arrays too, and what is ragged an array of objects.
    """
    first = members[0]
    if isinstance(first, Mapping | tuple) and first and _are_alike(members):
        keys = first if isinstance(first, Mapping) else range(len(first))
        return with_parts(first, [stack([member[key] for member in members]) for key in keys])
    try:
        batch = np.stack(members)
    except (ValueError, TypeError, RuntimeError):
        batch = np.fromiter(members, object, len(members))
    if all(type(m) is np.ndarray and m.ndim and m.dtype == batch.dtype for m in members):
        return batch
    column = batch.view(_Column)
    column.members = list(members)
    return column


def unstack(batch: Any) -> list[Any]:
    """Undoes `stack`. Each entry comes back with the type that it had.

    >>> unstack(stack([{"a": (1, "left"), "b": ()}, {"a": (2, None), "b": (0.5,)}]))
    [{'a': (1, 'left'), 'b': ()}, {'a': (2, None), 'b': (0.5,)}]
    """
    if isinstance(batch, Mapping | tuple):
        columns = map(unstack, batch.values() if isinstance(batch, Mapping) else batch)
        return [with_parts(batch, parts) for parts in zip(*columns, strict=True)]
    if isinstance(batch, _Column) and batch.members is not None:
        return list(batch.members)
    return list(batch)


def _are_alike(members: Sequence[Any]) -> bool:
    """Whether they all have the keys of the first, a dict, or the length of the first, a tuple."""
    first = members[0]
    if isinstance(first, Mapping):
        return all(isinstance(m, Mapping) and m.keys() == first.keys() for m in members)
    return all(isinstance(m, tuple) and len(m) == len(first) for m in members)


def put_members(cameras: Sequence[Camera], batch: Any, samples: Sequence[Sample]) -> Any:
    """Returns a copy of a batch of observations in which the cameras show what the samples do."""
    for camera in cameras:
        arrays = camera.get(batch).copy()
        for sample in samples:
            arrays[sample.member] = camera.get(sample.obs)
        batch = camera.put(arrays, batch)
    return batch
