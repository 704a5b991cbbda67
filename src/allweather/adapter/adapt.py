"""`Adapt`, and its transform, by which frames also meet an adapter in the runner."""

import collections
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from allweather.adapter.backends.base import State, join_states
from allweather.adapter.fallback import Fallback, FallbackMode, Selector
from allweather.adapter.runtime import Adapter
from allweather.core.errors import InputError
from allweather.wrappers.base import FrameWrapper
from allweather.wrappers.cameras import Axes, Camera, Names, Ranges
from allweather.wrappers.transform import FrameTransform, Sample

log = logging.getLogger(__name__)


@dataclass
class _Stream:
    """What is remembered of one camera's episode, while its frames keep their `shape`."""

    shape: tuple[int, ...]
    selector: Selector
    state: State = ()


class RestoreTransform(FrameTransform):
    """Steps an adapter on each new frame of each camera. Frames of one size form a batch.

    Args:
        cameras: Where they lie in an observation.
        rule: What to do where the confidence is low.
        trace: Adds to `info["adapter"]`, by camera, the newest `input`, the `output`, any
            `confidence`, and which `fallback` it is, or "". Where the output leaves the
            background out, also the `restored` frame and the `mask`.
    """

    def __init__(
        self,
        adapter: Adapter,
        cameras: Sequence[Camera],
        rule: Fallback | None = None,
        trace: bool = False,
    ) -> None:
        super().__init__(cameras)
        self._rule = rule or Fallback()
        self._rule.check_adapter(adapter)
        self.adapter = adapter
        self._trace = trace
        self._names = [adapter.output, "confidence"]
        if trace and adapter.output != "restored":
            self._names += ["restored", "mask"]
        self._streams: dict[tuple[int, str], _Stream] = {}

    def apply(self, samples: Sequence[Sample]) -> None:
        # A stream's second new frame must wait for the state that its first one leaves.
        batches = collections.defaultdict(list)
        for sample in samples:
            for camera, frames in sample.frames.items():
                stream, shape = self._streams.get((sample.member, camera)), frames.shape[1:]
                if sample.follows_reset or not stream or stream.shape != shape:
                    stream = _Stream(shape, Selector(self._rule))
                    self._streams[sample.member, camera] = stream
                sample.frames[camera] = frames.copy()
                for t in range(len(frames)):
                    batches[t, shape].append((stream, sample, camera, t))
        for _, batch in sorted(batches.items()):
            self._step(batch)

    def _step(self, batch: Sequence[tuple[_Stream, Sample, str, int]]) -> None:
        """Repairs frame t of each sample's camera in place, and reports on it."""
        frames = np.stack([sample.frames[camera][t] for _, sample, camera, t in batch])
        states = [stream.state for stream, *_ in batch]
        is_first = np.array([not one for one in states])
        # The state of a stream that starts is dropped, so any other stands in for it.
        stand_in = next(filter(None, states), ())
        state = join_states([one or stand_in for one in states])
        results, state = self.adapter.step(frames, state, is_first, self._names)
        for i, (stream, sample, camera, t) in enumerate(batch):
            stream.state = tuple(part[i : i + 1] for part in state)
            made = {name: result[i] for name, result in results.items()}
            output, is_fallback = made.pop(self.adapter.output), False
            if "confidence" in made:
                confidence = float(made["confidence"])
                self.report(sample, camera, {"confidence": confidence})
            if self._rule.fallback:
                output, is_fallback = stream.selector.select(frames[i], output, confidence)
                self.report(sample, camera, {"fallback": is_fallback})
            if self._trace:
                fallback = self._rule.fallback if is_fallback else ""
                trace = {"input": frames[i], "output": output, "fallback": fallback}
                sample.added.setdefault("adapter", {})[camera] = made | trace
            sample.frames[camera][t] = output


class Adapt(FrameWrapper):
    """Repairs an environment's frames with a frozen adapter.

    Each camera of each member is an `Adapter.stream`, which starts anew with every episode.
    The spaces stay the same, unless there is no image: then `render()` becomes the observation.
    If the adapter has a monitor, `info` gains its `confidence`, keyed by camera where there are
    several. That is an estimate, and no guarantee of safety. `env`, `cameras`, `layout`,
    `value_range` and `size` are as for `Corrupt`.

    Args:
        adapter: From `Adapter.load`. It runs once a step for each size of frame, on all members
            and cameras together.
        fallback: What to give for a frame of low confidence: "hold" repeats the episode's last
            good output, and "pass" gives the input. `info` then also says whether a frame was a
            `fallback`. The default is the repair, whatever its confidence.
        threshold: A confidence under this, from 0 to 1, is low. By default it is low from when it
            suddenly halves until it is 0.5 again, and in the long run at most a tenth of the
            frames are held. A confidence that hovers about a given threshold makes frames stutter.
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
        threshold: float | None = Fallback.threshold,
        max_hold: int = Fallback.max_hold,
    ) -> None:
        super().__init__(env, cameras, layout, value_range, size)
        if not isinstance(adapter, Adapter):
            raise InputError(f"Adapt takes an Adapter; got {adapter!r}. Use Adapter.load(...).")
        if shown := (env.metadata or {}).get("allweather"):
            for warning in adapter.warnings(shown["task"], shown["scene"]):
                log.warning("%s", warning)
        rule = Fallback(fallback, threshold, max_hold)
        self.transform = RestoreTransform(adapter, self._cameras, rule)
