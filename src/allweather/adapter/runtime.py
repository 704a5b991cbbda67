"""`Adapter`: a trained adapter, frozen, from NumPy frames to NumPy frames."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch

from allweather.adapter.backends.base import Arrays, Engine, Output
from allweather.adapter.sources import FILE_NAME, Source, open_engine, source_name
from allweather.core.errors import InputError, check_choice
from allweather.media.frames import check_frames

__all__ = ["FILE_NAME", "Adapter", "Output", "Outputs"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outputs:
    """All that an adapter makes of some frames. What it cannot make is None.

    Attributes:
        restored: (..., H, W, 3) uint8: the frames without their corruption.
        foreground: (..., H, W, 3) uint8: the restored foreground on black.
        mask: (..., H, W) float32: the probability that a pixel is foreground.
        confidence: (...) float32: the probability that a frame is repaired well.
        seen: (..., H, W, 3) uint8: what calling the adapter gives.
    """

    restored: np.ndarray
    foreground: np.ndarray | None
    mask: np.ndarray | None
    confidence: np.ndarray | None
    seen: np.ndarray


class Adapter:
    """Repairs frames one at a time, with no memory and no label of the corruption.

    Make one with `Adapter.load`.

    Attributes:
        output: What a call returns: "foreground", "restored" or "masked".
        output_was_chosen: Whether the caller named it, rather than leaving it to the file.
        size: (H, W) at which it works, or None for any. Other sizes are scaled to this and back.
        tasks: The tasks that it was fitted on, where they are known.
        scenes: Likewise, the scenes.
        name: What results call it.
        hash: Identifies its weights. A callable has none.
        provenance: The command, seed, budget and hardware that made it.
        has_mask: Whether it can tell the foreground from the rest.
        has_monitor: Whether it gives a confidence.
        stride: Shifting a frame by a multiple of this many pixels shifts its repair alike.
        reach: How many pixels away a change can still alter a repaired pixel.

    >>> adapter = Adapter.load("dmc")
    >>> adapter(np.zeros((2, 84, 84, 3), np.uint8)).shape, adapter.output
    ((2, 84, 84, 3), 'foreground')
    """

    def __init__(self, engine: Engine, name: str, output: Output | None = None) -> None:
        self._engine, self.name, traits = engine, name, engine.traits
        self.size, self.tasks, self.scenes = traits.size, traits.tasks, traits.scenes
        self.hash, self.provenance = traits.hash, traits.provenance
        self.has_mask, self.has_monitor = traits.has_mask, traits.has_monitor
        self.stride, self.reach = traits.stride, traits.reach
        self.output: Output = output or traits.output
        self.output_was_chosen = output is not None
        check_choice("output", self.output, get_args(Output))
        if self.output != "restored" and not self.has_mask:
            raise InputError(
                f"The adapter {name} has no mask, so it cannot give the {self.output} output. Use "
                "it with a policy that saw the full scene, or fit one on frames with masks."
            )
        self._native = self._told_of_resizing = False

    @classmethod
    def load(
        cls,
        source: Source,
        output: Output | None = None,
        device: str | torch.device = "auto",
        task: str | None = None,
    ) -> "Adapter":
        """Loads an adapter, or someone else's restorer.

        Args:
            source: A shipped adapter's name ("dmc"); a .safetensors or .onnx file; a folder from
                `fit` or `harden`; "hf:owner/name"; or a restorer, as a callable or as
                "module:callable".
            output: "foreground" for a policy trained on the foreground scene, or "restored" for
                one trained on the full scene. "masked" is the foreground without the repair.
                The default is in the file.
            device: auto, cpu, cuda or cuda:N.
            task: Picks the mask head of an adapter that has one for each task.
        """
        return cls(open_engine(source, device, task), source_name(source), output)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Repairs (..., H, W, 3) uint8 frames into new ones of the same shape."""
        return self._run(frames, [self.output])[self.output]

    def with_confidence(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns what a call does, and each frame's confidence if there is a monitor."""
        results = self._run(frames, [self.output] + ["confidence"] * self.has_monitor)
        return results[self.output], results.get("confidence")

    def outputs(self, frames: np.ndarray) -> Outputs:
        """Returns both outputs, the mask and the confidence for (..., H, W, 3) uint8 frames."""
        names = [self.output, "restored", *["foreground", "mask"] * self.has_mask]
        results = self._run(frames, [*dict.fromkeys(names), *["confidence"] * self.has_monitor])
        foreground, mask, confidence = map(results.get, ("foreground", "mask", "confidence"))
        return Outputs(results["restored"], foreground, mask, confidence, results[self.output])

    def with_output(self, output: Output) -> "Adapter":
        """Returns the same adapter with another output."""
        if output == self.output:
            return self
        other = Adapter(self._engine, self.name, output)
        return other.native() if self._native else other

    def native(self) -> "Adapter":
        """Returns the same adapter, working at each frame's own size instead of scaling it."""
        other = copy.copy(self)
        other._native = True
        return other

    def __repr__(self) -> str:
        return f"Adapter({self.name!r}, output={self.output!r})"

    def _run(self, frames: np.ndarray, names: Sequence[str]) -> Arrays:
        *lead, height, width, _ = check_frames(frames).shape
        resized = self.size not in (None, (height, width)) and not self._native
        if resized and self.size and not self._told_of_resizing:
            self._told_of_resizing = True
            message = "The adapter works at %d×%d, so frames of %d×%d are scaled to that and back."
            log.warning(message, *self.size, height, width)
        flat = frames.reshape(-1, height, width, 3)
        # An engine need not take an empty batch.
        batch = flat if len(flat) else np.zeros((1, height, width, 3), np.uint8)
        results = self._engine.run(batch, names, self._native)
        return {name: a[: len(flat)].reshape((*lead, *a.shape[1:])) for name, a in results.items()}
