"""The `Adapt` wrapper."""

import logging
from collections.abc import Sequence
from typing import Any

from allweather.adapter.runtime import Adapter
from allweather.adapter.transform import Fallback, FallbackMode, RestoreTransform
from allweather.core.errors import InputError
from allweather.wrappers.base import FrameWrapper
from allweather.wrappers.cameras import Axes, Names, Ranges

log = logging.getLogger(__name__)


class Adapt(FrameWrapper):
    """Repairs an environment's frames with a frozen adapter.

    The spaces stay the same, unless there is no image: then `render()` becomes the observation.
    If the adapter has a monitor, `info` gains its `confidence`, keyed by camera where there are
    several. That is an estimate, and no guarantee of safety. `env`, `cameras`, `layout`,
    `value_range` and `size` are as for `Corrupt`.

    Args:
        adapter: From `Adapter.load`. It runs once a step for each size of frame, on all members
            and cameras together.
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
        super().__init__(env, cameras, layout, value_range, size)
        if not isinstance(adapter, Adapter):
            raise InputError(f"Adapt takes an Adapter; got {adapter!r}. Use Adapter.load(...).")
        if shown := (env.metadata or {}).get("allweather"):
            for warning in adapter.warnings(shown["task"], shown["scene"]):
                log.warning("%s", warning)
        rule = Fallback(fallback, threshold, max_hold)
        self.adapter = adapter
        self.transform = RestoreTransform(adapter, self._cameras, rule)
