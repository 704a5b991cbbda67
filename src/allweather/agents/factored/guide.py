"""Foreground masks for the guided split."""

import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.agents.setup import Setup
from allweather.core.errors import InputError
from allweather.rollout.runner import Columns, Info

SIMULATOR = "simulator"
_FRAMES_AT_ONCE = 64


class Guide:
    """Gives (H, W) bool masks, from the simulator or from an adapter that sees only the frames.

    Attributes:
        env_options: What the environments must be made with.
    """

    def __init__(self, source: str, setup: Setup) -> None:
        self._adapter = None
        self.env_options = {"masks": True} if source == SIMULATOR else {}
        if source == SIMULATOR and not setup.task.has_masks(setup.config):
            raise InputError(
                "This environment has no masks to guide with. Pass --masks module:function, or "
                "name an adapter as the guide."
            )
        if source != SIMULATOR:
            try:
                self._adapter = Adapter.load(source, None, setup.device, setup.spec.task)
            except InputError as error:
                raise InputError(f"A guide is {SIMULATOR} or an adapter. {error}") from None
            if not self._adapter.has_mask:
                raise InputError(
                    f"The adapter {source} has no mask to guide with. Fit one on frames with "
                    f"masks, or use --guide {SIMULATOR}."
                )

    def of_step(self, frame: np.ndarray, info: Info) -> np.ndarray:
        return self._found(frame) if self._adapter else info["mask"]

    def of_episode(self, episode: Columns) -> np.ndarray:
        frames = episode["frames"]
        if self._adapter:
            starts = range(0, len(frames), _FRAMES_AT_ONCE)
            return np.concatenate([self._found(frames[i : i + _FRAMES_AT_ONCE]) for i in starts])
        if "masks" not in episode:
            raise InputError("The stored episodes have no masks. Name an adapter as the guide.")
        return episode["masks"]

    def _found(self, frames: np.ndarray) -> np.ndarray:
        assert self._adapter
        mask = self._adapter.outputs(frames).mask
        assert mask is not None
        return mask > 0.5
