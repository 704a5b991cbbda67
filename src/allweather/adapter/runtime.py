"""`Adapter`: a trained adapter, frozen, from NumPy frames to NumPy frames."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.frozen import Frozen
from allweather.adapter.model import AcoMoe, Architecture, Repair, from_unit, to_unit
from allweather.core.devices import autocast, make_fork_safe, pick_device
from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath
from allweather.core.frames import Size, check_frames, resize, to_frames, to_tensor
from allweather.core.graphs import Graphed
from allweather.core.weights import SHIPPED, Weights

log = logging.getLogger(__name__)

Output = Literal["foreground", "restored"]
FILE_NAME = "adapter.safetensors"
_PIXELS_PER_BATCH = 16 * 84 * 84


@dataclass(frozen=True)
class Outputs:
    """All that an adapter makes of some frames.

    Attributes:
        restored: (..., H, W, 3) uint8: the frames without their corruption.
        foreground: (..., H, W, 3) uint8: the restored foreground on black.
        mask: (..., H, W) float32: the probability that a pixel is foreground.
    """

    restored: np.ndarray
    foreground: np.ndarray
    mask: np.ndarray


class Adapter:
    """Repairs frames one at a time, with no memory and no label of the corruption.

    Make one with `Adapter.load`.

    Attributes:
        output: What a call returns: "foreground" or "restored".
        size: (H, W) at which it works. Other sizes are scaled to this and back.
        tasks: The tasks that it was fitted on.
        scenes: The scenes that it was fitted on.
        name: What results call it.
        hash: Identifies its weights.
        provenance: The command, seed, budget and hardware that made it.

    >>> adapter = Adapter.load("dmc")
    >>> adapter(np.zeros((2, 84, 84, 3), np.uint8)).shape, adapter.output
    ((2, 84, 84, 3), 'foreground')
    """

    def __init__(
        self, weights: Weights, name: str, output: Output | None, device: str | torch.device
    ) -> None:
        make_fork_safe()
        self._arguments = weights, name, output, device
        self._device = pick_device(device)
        self.name, self.hash, self.provenance = name, weights.hash, weights.provenance
        with weights.trusting_config(), torch.random.fork_rng(devices=[]):
            config = weights.config
            self.output: Output = output or config["output"]
            self.size: Size = config["size"][0], config["size"][1]
            self.tasks, self.scenes = tuple(config["tasks"]), tuple(config["scenes"])
            net = AcoMoe(Architecture(**config["architecture"]))
        check_choice("output", self.output, get_args(Output))
        weights.fill(net)
        self._frozen = Frozen(net.to(self._device), gather=self._device.type == "cuda")
        self._run = Graphed(self._infer)
        self._told_of_resizing = False

    @classmethod
    def load(
        cls, source: StrPath, output: Output | None = None, device: str | torch.device = "auto"
    ) -> "Adapter":
        """Loads an adapter.

        Args:
            source: A shipped adapter's name ("dmc"), a file, or a folder from `fit` or `harden`.
            output: "foreground" for a policy trained on the foreground scene, or "restored" for
                one trained on the full scene. The default is in the file.
            device: auto, cpu, cuda or cuda:N.
        """
        shipped = {path.stem: path for path in (SHIPPED / "adapters").glob("*.safetensors")}
        path = shipped.get(source, Path(source)) if isinstance(source, str) else Path(source)
        if not path.exists():
            raise InputError(
                f"There is no adapter {str(source)!r}. Give the path of a file or of a run "
                f"folder, or a shipped adapter's name: {', '.join(shipped)}."
            )
        if path.is_dir():
            path = path / FILE_NAME
            if not path.exists():
                raise InputError(
                    f"{source} holds no {FILE_NAME}. If its fit was stopped, repeat the command."
                )
        return cls(Weights.load(path, "adapter"), str(source), output, device)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Repairs (..., H, W, 3) uint8 frames into new ones of the same shape."""
        result = np.empty(check_frames(frames).shape, np.uint8)
        for rows, repair in self._repair(frames):
            self._store(getattr(repair, self.output), result, rows)
        return result

    def outputs(self, frames: np.ndarray) -> Outputs:
        """Returns both outputs and the mask for (..., H, W, 3) uint8 frames."""
        restored, foreground = np.empty((2, *check_frames(frames).shape), np.uint8)
        mask = np.empty(frames.shape[:-1], np.float32)
        size = frames.shape[-3], frames.shape[-2]
        for rows, repair in self._repair(frames):
            self._store(repair.restored, restored, rows)
            self._store(repair.foreground, foreground, rows)
            mask.reshape(-1, *size)[rows] = resize(repair.mask_logit.sigmoid(), size)[:, 0].cpu()
        return Outputs(restored, foreground, mask)

    @property
    def output_was_chosen(self) -> bool:
        """Whether the caller named `output`, rather than leaving it to the file."""
        return self._arguments[2] is not None

    def with_output(self, output: Output) -> "Adapter":
        """Returns the same adapter with another output."""
        weights, name, _, device = self._arguments
        return self if output == self.output else Adapter(weights, name, output, device)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process builds its own network and CUDA graphs.
        return Adapter, self._arguments

    def __repr__(self) -> str:
        return f"Adapter({self.name!r}, output={self.output!r})"

    def _repair(self, frames: np.ndarray) -> Iterator[tuple[slice, Repair]]:
        height, width = frames.shape[-3:-1]
        if (height, width) != self.size and not self._told_of_resizing:
            self._told_of_resizing = True
            message = "The adapter works at %d×%d, so frames of %d×%d are scaled to that and back."
            log.warning(message, *self.size, height, width)
        flat = frames.reshape(-1, height, width, 3)
        pixels = _PIXELS_PER_BATCH * (16 if self._device.type == "cuda" else 1)
        batch = max(pixels // max(height * width, self.size[0] * self.size[1]), 1)
        for start in range(0, len(flat), batch):
            rows = slice(start, start + batch)
            x = to_unit(resize(to_tensor(flat[rows], self._device), self.size))
            yield rows, self._run(x)

    def _infer(self, x: Tensor) -> Repair:
        # A CPU keeps float32, so that results do not depend on which processor it is.
        if not x.is_cuda:
            return self._frozen(x)
        with autocast(self._device):
            return self._frozen(x)

    @staticmethod
    def _store(images: Tensor, result: np.ndarray, rows: slice) -> None:
        size = result.shape[-3], result.shape[-2]
        result.reshape(-1, *size, 3)[rows] = to_frames(from_unit(resize(images, size)))
