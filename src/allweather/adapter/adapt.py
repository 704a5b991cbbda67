"""The `Adapt` wrapper."""

import logging
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.core.errors import InputError
from allweather.envs.frame_wrapper import FrameWrapper
from allweather.envs.simulator import PixelEnv

log = logging.getLogger(__name__)


class Adapt(FrameWrapper, gym.utils.RecordConstructorArgs):
    """Repairs an environment's frames with a frozen adapter. The spaces stay the same.

    Args:
        env: Any Gymnasium environment whose observations are (H, W, 3) uint8.
        adapter: From `Adapter.load`.
    """

    def __init__(self, env: gym.Env, adapter: Adapter) -> None:
        if not isinstance(adapter, Adapter):
            raise InputError(f"Adapt takes an Adapter; got {adapter!r}. Use Adapter.load(...).")
        gym.utils.RecordConstructorArgs.__init__(self, adapter=adapter, _disable_deepcopy=True)
        super().__init__(env)
        self.adapter = adapter
        if isinstance(inner := env.unwrapped, PixelEnv):
            for doubt in adapter_doubts(adapter, inner.simulator.name, inner.scene):
                log.warning("%s", doubt)

    def transform(self, frame: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        return self.adapter(frame), {}


def adapter_doubts(adapter: Adapter, task: str, scene: str) -> list[str]:
    """Says how a task or a scene departs from what the adapter was fitted on."""
    doubts = []
    if task not in adapter.tasks:
        doubts.append(
            f"The adapter {adapter.name} was fitted on {', '.join(adapter.tasks)}, not on {task}. "
            "`allweather harden` fits one for this task."
        )
    if scene not in adapter.scenes:
        doubts.append(f"The adapter {adapter.name} was not fitted on the {scene} scene.")
    return doubts
