"""Our adapters as a restorer, and the content of their weight files."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from allweather.adapter.backends.base import Results, State, Traits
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
from allweather.compute.acceleration import Graphed
from allweather.compute.devices import autocast, make_fork_safe, pick_device
from allweather.compute.weights import Weights
from allweather.core.errors import InputError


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
    """Runs a weight file through PyTorch, with the mask head whose number is `head`."""

    def __init__(self, weights: Weights, device: str | torch.device, task: str | None) -> None:
        make_fork_safe()
        self.weights = weights
        self.device = pick_device(device)
        self._arguments = weights, device, task
        net, config = load_net(weights), weights.config
        with weights.trusting_config():
            self.size = config["size"][0], config["size"][1]
            self.traits = Traits(
                output=config["output"],
                size=self.size,
                tasks=tuple(config["tasks"]),
                scenes=tuple(config["scenes"]),
                hash=weights.hash,
                provenance=weights.provenance,
                has_mask=config.get("masks", True),
                has_monitor=net.monitor is not None,
                stride=net.shape.stride,
                reach=net.shape.reach,
                device=self.device,
            )
        if net.mask_heads > 1 and task not in self.traits.tasks:
            raise InputError(
                f"This adapter has a mask head for each of {', '.join(self.traits.tasks)}. "
                f"Name one of those as the task; got {task!r}."
            )
        self.head = self.traits.tasks.index(task) if net.mask_heads > 1 else 0
        self._frozen = Frozen(net.to(self.device), gather=self.device.type == "cuda")
        self._graphed = Graphed(self._infer_on_gpu)

    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        x = to_unit(frames)
        # A CPU keeps float32, so that results do not depend on which processor it is.
        judge = "confidence" in names
        repair = self._graphed(x) if x.is_cuda else self._frozen(x, self.head, judge)
        return {name: read_off(name, x, repair) for name in names}, state

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process builds its own network and CUDA graphs.
        return Network, self._arguments

    def _infer_on_gpu(self, x: Tensor) -> Repair:
        with autocast(self.device):
            return self._frozen(x, self.head)


def read_off(name: str, x: Tensor, repair: Repair) -> Tensor:
    """Returns one of the results of `Restorer.step` from the repair of `x`."""
    if name == "mask":
        return repair.mask_logit.sigmoid()
    if name == "confidence":
        assert repair.confidence is not None
        return repair.confidence
    image = on_black(x, repair.mask_logit) if name == "masked" else getattr(repair, name)
    return from_unit(image).round().clamp(0, 255)
