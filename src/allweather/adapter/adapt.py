"""The `Adapt` wrapper."""

import logging
from collections.abc import Sequence
from typing import Any

from allweather.adapter.runtime import Adapter
from allweather.adapter.transform import Fallback, FallbackMode, RestoreTransform
from allweather.core.errors import InputError
from allweather.wrappers.base import FrameWrapper
from allweather.wrappers.cameras import Axes, Camera, Names, Ranges
from allweather.wrappers.transform import FrameTransform, Info

log = logging.getLogger(__name__)


class Adapt(FrameWrapper):
    """Repairs an environment's frames with a frozen adapter.

    The spaces stay the same, unless there is no image: then `render()` becomes the observation.
    If the adapter has a monitor, `info` gains its `confidence`, keyed by camera where there are
    several. That is an estimate, and no guarantee of safety.

    Args:
        env: A gymnasium.Env, a Gymnasium vector environment or a Stable-Baselines3 VecEnv. The
            result is of the same kind.
        adapter: From `Adapter.load`. It runs once a step for each size of frame, on all members
            and cameras together.
        cameras: The keys of a Dict observation to repair, nested ones joined by "/". The default
            is every entry that is plainly an image.
        layout: The axes where the shape does not settle them, such as "CHW", "THW" or "(TC)HW".
            One for all cameras, or a dict by camera.
        value_range: (black, white) where the space's bounds do not settle them. One for all
            cameras, or a dict by camera.
        size: A side or (H, W) to scale `render()` to, where that is the observation.
        fallback: What to give when the confidence is under `threshold`: "hold" repeats the
            episode's last confident output, and "pass" gives the input. `info` then also says
            whether a frame was a `fallback`. The default is the repair, whatever its confidence.
        threshold: From 0 to 1.
        max_hold: After so many held frames in a row the repair is given again, since a frozen
            picture soon misleads a policy more than a poor one does.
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
        fallback: FallbackMode | None = None,
        threshold: float = Fallback.threshold,
        max_hold: int = Fallback.max_hold,
    ) -> None:
        super().__init__(
            env,
            adapter=adapter,
            cameras=cameras,
            layout=layout,
            value_range=value_range,
            size=size,
            fallback=fallback,
            threshold=threshold,
            max_hold=max_hold,
        )
        self.adapter = adapter

    @staticmethod
    def build_transform(
        env: Any, cameras: list[Camera], members: int, options: Info
    ) -> FrameTransform:
        adapter = options["adapter"]
        if not isinstance(adapter, Adapter):
            raise InputError(f"Adapt takes an Adapter; got {adapter!r}. Use Adapter.load(...).")
        if shown := (env.metadata or {}).get("allweather"):
            for warning in adapter.warnings(shown["task"], shown["scene"]):
                log.warning("%s", warning)
        rule = Fallback(options["fallback"], options["threshold"], options["max_hold"])
        return RestoreTransform(adapter, cameras, rule)
