"""Our own adapters as an engine, and the content of their weight files."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.backends.base import Arrays, Traits
from allweather.adapter.models.aco_moe import (
    AcoMoe,
    Architecture,
    Repair,
    from_unit,
    on_black,
    to_unit,
)
from allweather.adapter.models.frozen import Frozen
from allweather.adapter.models.monitor import Monitor
from allweather.compute.devices import autocast, make_fork_safe, pick_device
from allweather.compute.graphs import Graphed
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.media.frames import resize, to_frames, to_tensor

_PIXELS_PER_BATCH = 16 * 84 * 84


def build_net(config: Mapping[str, Any]) -> AcoMoe:
    """Builds the untrained network that a weight file's config describes."""
    specialist = config.get("specialist")
    return AcoMoe(
        Architecture(**config["architecture"]),
        len(config["tasks"]) if config.get("task_heads") else 1,
        AcoMoe(Architecture(**specialist)) if specialist else None,
    )


def load_net(weights: Weights) -> AcoMoe:
    """Rebuilds a trained network, with its monitor if it has one."""
    with weights.trusting_config(), torch.random.fork_rng(devices=[]):
        net = build_net(weights.config)
        if weights.config.get("monitor"):
            net.monitor = Monitor(net.shape.widths[-1])
    weights.fill(net)
    return net


class Network:
    """Runs a weight file through PyTorch.

    Attributes:
        head: Which of its mask heads is in use.
    """

    def __init__(self, weights: Weights, device: str | torch.device, task: str | None) -> None:
        make_fork_safe()
        self.weights, self._arguments = weights, (weights, device, task)
        self.device, net, config = pick_device(device), load_net(weights), weights.config
        with weights.trusting_config():
            self.size = config["size"][0], config["size"][1]
            self.traits = Traits(
                config["output"],
                self.size,
                tuple(config["tasks"]),
                tuple(config["scenes"]),
                weights.hash,
                weights.provenance,
                config.get("masks", True),
                net.monitor is not None,
                net.shape.stride,
                net.shape.reach,
            )
        if net.mask_heads > 1 and task not in self.traits.tasks:
            raise InputError(
                f"This adapter has a mask head for each of {', '.join(self.traits.tasks)}. "
                f"Name one of those as the task; got {task!r}."
            )
        self.head = self.traits.tasks.index(task) if net.mask_heads > 1 else 0
        self._frozen = Frozen(net.to(self.device), gather=self.device.type == "cuda")
        self._graphed = Graphed(self._infer_on_gpu)

    def run(self, frames: np.ndarray, names: Collection[str], native: bool) -> Arrays:
        size = frames.shape[1], frames.shape[2]
        working = size if native else self.size
        pixels = _PIXELS_PER_BATCH * (16 if self.device.type == "cuda" else 1)
        batch = max(pixels // max(size[0] * size[1], working[0] * working[1]), 1)
        parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
        for start in range(0, len(frames), batch):
            x = to_unit(resize(to_tensor(frames[start : start + batch], self.device), working))
            repair = self._infer(x, judge="confidence" in names)
            for name in names:
                result = read_off(name, x, repair)
                if name == "confidence":
                    parts[name].append(result.cpu().numpy())
                elif name == "mask":
                    parts[name].append(resize(result, size)[:, 0].cpu().numpy())
                else:
                    parts[name].append(to_frames(from_unit(resize(result, size))))
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process builds its own network and CUDA graphs.
        return Network, self._arguments

    def _infer(self, x: Tensor, judge: bool) -> Repair:
        # A CPU keeps float32, so that results do not depend on which processor it is.
        return self._graphed(x) if x.is_cuda else self._frozen(x, self.head, judge)

    def _infer_on_gpu(self, x: Tensor) -> Repair:
        with autocast(self.device):
            return self._frozen(x, self.head)


def read_off(name: str, x: Tensor, repair: Repair) -> Tensor:
    """Returns an output, the mask or the confidence of the repair of `x`."""
    if name == "mask":
        return repair.mask_logit.sigmoid()
    return on_black(x, repair.mask_logit) if name == "masked" else getattr(repair, name)
