"""The `Adapt` wrapper."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.core.errors import InputError
from allweather.envs.cameras import Axes, Camera, Names, Ranges
from allweather.envs.editor import Editor, Info, Turn
from allweather.envs.frame_wrapper import FrameWrapper
from allweather.envs.simulator import PixelEnv

log = logging.getLogger(__name__)


class Adapt(FrameWrapper):
    """Repairs an environment's frames with a frozen adapter.

    The spaces stay the same, unless there is no image: then `render()` becomes the observation.

    Args:
        env: A gymnasium.Env, a Gymnasium vector environment or a Stable-Baselines3 VecEnv. The
            result is of the same kind.
        adapter: From `Adapter.load`. It runs once a step for each size of frame, on all members
            and cameras together.
        cameras: The keys of a Dict observation to repair, nested ones joined by "/". The default
            is every entry that is plainly an image.
        layout: The axes where the shape does not settle them, such as "CHW", "THW" or "(TC)HW".
            One for all cameras, or a dict by camera.
        value_range: (black, white) where the space's bounds do not settle them. Likewise.
        size: A side or (H, W) to scale `render()` to, where that is the observation.
    """

    def __init__(
        self,
        env: Any,
        adapter: Adapter,
        *,
        cameras: Names = None,
        layout: Axes = None,
        value_range: Ranges = None,
        size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            env, adapter=adapter, cameras=cameras, layout=layout, value_range=value_range, size=size
        )
        self.adapter = adapter

    @staticmethod
    def build_editor(env: Any, cameras: list[Camera], members: int, options: Info) -> Editor:
        adapter = options["adapter"]
        if not isinstance(adapter, Adapter):
            raise InputError(f"Adapt takes an Adapter; got {adapter!r}. Use Adapter.load(...).")
        inner = getattr(env.unwrapped, "envs", [env])[0].unwrapped
        if isinstance(inner, PixelEnv):
            for doubt in adapter_doubts(adapter, inner.simulator.name, inner.scene):
                log.warning("%s", doubt)
        return Repairer(cameras, members, adapter)


class Repairer(Editor):
    """Runs an adapter on all new frames of one size as a batch."""

    def __init__(self, cameras: list[Camera], members: int, adapter: Adapter) -> None:
        super().__init__(cameras, members)
        self.adapter = adapter

    def change(self, turns: Sequence[Turn]) -> None:
        for size in dict.fromkeys(camera.layout.size for camera in self.cameras):
            jobs = [(turn, c.name) for turn in turns for c in self.cameras if c.layout.size == size]
            repaired = self.adapter(np.concatenate([turn.frames[name] for turn, name in jobs]))
            for turn, name in jobs:
                count = len(turn.frames[name])
                turn.frames[name], repaired = repaired[:count], repaired[count:]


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
