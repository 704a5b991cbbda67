"""What `Corrupt` and `Adapt` share, whichever kind of environment they wrap."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from allweather.wrappers.cameras import Camera
from allweather.wrappers.stacks import Slot, StackMemory

Info = dict[str, Any]


@dataclass(slots=True)
class Sample:
    """One observation of one member of a batch, on its way through an transform.

    Attributes:
        member: Its index in a vector environment, or 0.
        obs: The observation, which the transform replaces.
        info: The inner environment's, which is only read.
        first: Whether an episode starts here.
        seed: What that episode was reset with.
        frames: By camera, the frames that are new, (N, H, W, 3) uint8, which `change` replaces.
        places: By camera, where those lie in its stack.
        added: What `change` adds to `info`.
    """

    member: int
    obs: Any
    info: Info
    first: bool = False
    seed: int | None = None
    frames: dict[str, np.ndarray] = field(default_factory=dict)
    places: dict[str, list[int]] = field(default_factory=dict)
    added: Info = field(default_factory=dict)


class FrameTransform(abc.ABC):
    """Takes the new frames out of observations, has `change` work on them, and puts them back."""

    def __init__(self, cameras: Sequence[Camera], members: int) -> None:
        self.cameras = list(cameras)
        stacked = [camera for camera in cameras if camera.layout.lengths[0] > 1]
        self._stacks = [{c.name: StackMemory(c.layout) for c in stacked} for _ in range(members)]
        self._newest: list[dict[str, tuple[np.ndarray, np.ndarray]]] = [{} for _ in range(members)]

    @abc.abstractmethod
    def change(self, turns: Sequence[Sample]) -> None:
        """Replaces each turn's `frames` with new arrays. A member's turns come in order of time."""

    def edit(self, turns: Sequence[Sample]) -> None:
        """Replaces each turn's `obs`, and fills its `added`. No array is changed in place."""
        taken = [(turn, c, *self._take(turn, c)) for turn in turns for c in self.cameras]
        self.change(turns)
        for turn, camera, parts, frames, slots in taken:
            changed = turn.frames[camera.name]
            self._newest[turn.member][camera.name] = frames[-1], changed[-1].copy()
            parts = camera.layout.from_rgb(changed, parts)
            if slots:
                for place, part in zip(turn.places[camera.name], parts, strict=True):
                    slots[place].seen = part
                parts = np.array([slot.seen for slot in slots])
            turn.obs = camera.put(camera.layout.join(parts), turn.obs)

    def as_seen(self, member: int, picture: Any) -> Any:
        """Returns what became of a rendered picture if it is a camera's newest frame, else it."""
        for frame, seen in self._newest[member].values():
            if isinstance(picture, np.ndarray) and np.array_equal(picture, frame):
                return seen.copy()
        return picture

    def _take(self, turn: Sample, camera: Camera) -> tuple[np.ndarray, np.ndarray, list[Slot]]:
        parts = camera.layout.split(camera.get(turn.obs))
        slots: list[Slot] = []
        places = [0]
        if stack := self._stacks[turn.member].get(camera.name):
            slots, places = stack.follow(parts, turn.first)
            parts = parts[places]
        frames = camera.layout.to_rgb(parts)
        turn.frames[camera.name], turn.places[camera.name] = frames, places
        return parts, frames, slots
