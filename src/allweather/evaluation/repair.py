"""An adapter in front of a batch of observations, whatever their layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.rollout.batches import stack, unstack
from allweather.wrappers.cameras import Camera
from allweather.wrappers.transform import FrameTransform, Info, Sample


class BatchRepair(FrameTransform):
    """The runner's `see` for one batch of episodes. It repairs each frame once."""

    def __init__(self, cameras: Sequence[Camera], members: int, adapter: Adapter) -> None:
        super().__init__(cameras, members)
        self._adapter = adapter
        self._last: dict[int, Sample] = {}

    def __call__(self, batch: Any, infos: Sequence[Info]) -> Any:
        turns = [
            Sample(member, obs, info, first=member not in self._last)
            for member, (obs, info) in enumerate(zip(unstack(batch), infos, strict=True))
            # An episode that has ended shows its last observation again, with the same info.
            if member not in self._last or self._last[member].info is not info
        ]
        self.edit(turns)
        self._last |= {turn.member: turn for turn in turns}
        return stack([turn.obs for turn in self._last.values()])

    def change(self, turns: Sequence[Sample]) -> None:
        for name in (camera.name for camera in self.cameras):
            frames = [turn.frames[name] for turn in turns]
            ends = np.cumsum([len(part) for part in frames])[:-1]
            repaired = np.split(self._adapter(np.concatenate(frames)), ends)
            for turn, part in zip(turns, repaired, strict=True):
                turn.frames[name] = part
