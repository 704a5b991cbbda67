"""The `Adapt` wrapper."""

import logging
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.core.errors import InputError, check_choice, check_int, check_range
from allweather.envs.simulator import PixelEnv
from allweather.wrappers.base import FrameWrapper
from allweather.wrappers.cameras import Axes, Camera, Names, Ranges
from allweather.wrappers.transform import FrameTransform, Info, Sample

log = logging.getLogger(__name__)

Fallback = Literal["hold", "pass"]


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
        value_range: (black, white) where the space's bounds do not settle them. Likewise.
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
        fallback: Fallback | None = None,
        threshold: float = 0.5,
        max_hold: int = 5,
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
        inner = getattr(env.unwrapped, "envs", [env])[0].unwrapped
        if isinstance(inner, PixelEnv):
            for doubt in adapter_warnings(adapter, inner.simulator.name, inner.scene):
                log.warning("%s", doubt)
        if options["fallback"] is not None:
            check_choice("fallback", options["fallback"], get_args(Fallback))
            if not adapter.has_monitor:
                raise InputError(
                    f"The adapter {adapter.name} gives no confidence, so there is nothing to fall "
                    "back on. Leave `fallback` out, or fit an adapter with its monitor."
                )
        threshold = check_range("threshold", options["threshold"], 0, 1)
        max_hold = check_int("max_hold", options["max_hold"], 1)
        return RestoreTransform(cameras, members, adapter, options["fallback"], threshold, max_hold)


class RestoreTransform(FrameTransform):
    """Runs an adapter on all new frames of one size as a batch."""

    def __init__(
        self,
        cameras: list[Camera],
        members: int,
        adapter: Adapter,
        fallback: Fallback | None,
        threshold: float,
        max_hold: int,
    ) -> None:
        super().__init__(cameras, members)
        self.adapter = adapter
        self._fallback, self._threshold, self._max_hold = fallback, threshold, max_hold
        # By member and camera: the last confident output, and how often it has been repeated.
        self._held: dict[tuple[int, str], tuple[np.ndarray, int]] = {}

    def change(self, turns: Sequence[Sample]) -> None:
        for size in dict.fromkeys(camera.layout.size for camera in self.cameras):
            jobs = [(turn, c.name) for turn in turns for c in self.cameras if c.layout.size == size]
            inputs = np.concatenate([turn.frames[name] for turn, name in jobs])
            repaired, confidence = self.adapter.with_confidence(inputs)
            end = 0
            for turn, name in jobs:
                rows = slice(end, end + len(turn.frames[name]))
                end = rows.stop
                if confidence is not None:
                    self._watch(turn, name, repaired[rows], confidence[rows].tolist())
                turn.frames[name] = repaired[rows]

    def _watch(
        self, turn: Sample, camera: str, repaired: np.ndarray, confidences: list[float]
    ) -> None:
        """Replaces doubtful frames of `repaired` in place, and reports on the newest."""
        key, entries = (turn.member, camera), {"confidence": confidences[-1]}
        if turn.first:
            self._held.pop(key, None)
        for t, confidence in enumerate(confidences if self._fallback else []):
            good, repeats = self._held.get(key, (None, self._max_hold))
            doubtful = confidence < self._threshold
            entries["fallback"] = doubtful and (
                self._fallback == "pass" or repeats < self._max_hold
            )
            if not doubtful:
                self._held[key] = repaired[t].copy(), 0
            elif self._fallback == "pass":
                repaired[t] = turn.frames[camera][t]
            elif good is not None and entries["fallback"]:
                repaired[t], self._held[key] = good, (good, repeats + 1)
        for name, value in entries.items():
            if len(self.cameras) > 1:
                turn.added.setdefault(name, {})[camera] = value
            else:
                turn.added[name] = value


def adapter_warnings(adapter: Adapter, task: str, scene: str) -> list[str]:
    """Says how a task or a scene departs from what the adapter was fitted on."""
    doubts = []
    if adapter.tasks and task not in adapter.tasks:
        doubts.append(
            f"The adapter {adapter.name} was fitted on {', '.join(adapter.tasks)}, not on {task}. "
            "`allweather harden` fits one for this task."
        )
    if adapter.scenes and scene not in adapter.scenes:
        doubts.append(f"The adapter {adapter.name} was not fitted on the {scene} scene.")
    return doubts
