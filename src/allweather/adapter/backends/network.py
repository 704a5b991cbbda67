"""Our adapters as a restorer, and the content of their weight files."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from allweather.adapter.backends.base import Restorer, Results, State, Traits
from allweather.adapter.models.aco_moe import (
    AcoMoe,
    Architecture,
    Repair,
    from_unit,
    on_black,
    to_unit,
)
from allweather.adapter.models.frozen import Frozen
from allweather.adapter.models.frozen_mender import freeze_for_cpu
from allweather.adapter.models.generic import GENERIC_MODELS, Generic, GenericShape
from allweather.adapter.models.mender import Memory, Mender, MenderShape
from allweather.adapter.models.monitor import Monitor
from allweather.compute.acceleration import Graphed
from allweather.compute.devices import autocast, channels_last, make_fork_safe, pick_device
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.core.machine import keep_freed_memory


def build_net(config: Mapping[str, Any]) -> AcoMoe | Mender | Generic:
    """Builds the untrained network that a weight file's config describes."""
    if config.get("model") == "mender":
        return Mender(MenderShape(**config["architecture"]))
    if config.get("model") in GENERIC_MODELS:
        return Generic(config["model"], GenericShape(**config["architecture"]))
    specialist = config.get("specialist")
    return AcoMoe(
        Architecture(**config["architecture"]),
        len(config["tasks"]) if config.get("task_heads") else 1,
        AcoMoe(Architecture(**specialist)) if specialist else None,
    )


def load_net(weights: Weights) -> AcoMoe | Mender | Generic:
    """Rebuilds a trained network, with its monitor if it has one."""
    with weights.trusting_config(), torch.random.fork_rng(devices=[]):
        net = build_net(weights.config)
        if weights.config.get("monitor") and not isinstance(net, Generic):
            net.monitor = Monitor(net.shape.widths[-1])
    weights.fill(net)
    return net


def open_network(weights: Weights, device: str | torch.device, task: str | None) -> "Network":
    """Returns the restorer for a weight file. `task` picks among mask heads, if it has several."""
    net = load_net(weights)
    if isinstance(net, Mender):
        return MenderNetwork(net, weights, device, task)
    if isinstance(net, Generic):
        return GenericNetwork(net, weights, device, task)
    return MoeNetwork(net, weights, device, task)


class Network(Restorer):
    """Runs a weight file through PyTorch.

    A CPU keeps float32, so that results do not depend on which processor it is.
    """

    def __init__(self, weights: Weights, device: str | torch.device, task: str | None) -> None:
        make_fork_safe()
        self.weights = weights
        self.device = pick_device(device)
        self._arguments = weights, device, task
        config = weights.config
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
                has_monitor=bool(config.get("monitor")),
                device=self.device,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process builds its own network and CUDA graphs.
        return open_network, self._arguments


class MenderNetwork(Network):
    """Runs a Mender at each frame's own size. Its state is the `Memory`."""

    def __init__(
        self, net: Mender, weights: Weights, device: str | torch.device, task: str | None
    ) -> None:
        super().__init__(weights, device, task)
        keep_freed_memory()  # or paging in takes a third of a large frame's time
        self.traits.any_size = True
        net = channels_last(net, self.device).eval().requires_grad_(False)
        self._net = freeze_for_cpu(net) if self.device.type == "cpu" else net
        self._graphed = Graphed(self._infer_on_gpu)

    @torch.inference_mode()
    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        x = to_unit(frames)
        memory = self.recall(x, state, is_first)
        repair, memory = self._graphed(x, *memory) if x.is_cuda else self._net(x, memory)[:2]
        return {name: read_off(name, x, repair) for name in names}, memory

    def recall(self, frames: Tensor, state: State, is_first: Tensor) -> Memory:
        """Returns the state as a memory, which is blank for the streams that start."""
        if not state:
            return self._net.blank(frames)
        if not is_first.any():
            return Memory(*state)
        return Memory(*(part.masked_fill(is_first.view(-1, 1, 1, 1), 0) for part in state))

    def _infer_on_gpu(self, x: Tensor, *memory: Tensor) -> tuple[Repair, Memory]:
        with autocast(self.device):
            return self._net(x, Memory(*memory))[:2]


class MoeNetwork(Network):
    """Runs ACO-MoE, with the mask head whose number is `head`. It has no state."""

    def __init__(
        self, net: AcoMoe, weights: Weights, device: str | torch.device, task: str | None
    ) -> None:
        super().__init__(weights, device, task)
        self.traits.stride, self.traits.reach = net.shape.stride, net.shape.reach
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
        judge = "confidence" in names
        repair = self._graphed(x) if x.is_cuda else self._frozen(x, self.head, judge)
        return {name: read_off(name, x, repair) for name in names}, state

    def _infer_on_gpu(self, x: Tensor) -> Repair:
        with autocast(self.device):
            return self._frozen(x, self.head)


class GenericNetwork(Network):
    """Runs a generic restorer, which gives only the restored frame. It has no state."""

    def __init__(
        self, net: Generic, weights: Weights, device: str | torch.device, task: str | None
    ) -> None:
        super().__init__(weights, device, task)
        self.traits.stride = net.body.stride
        self._net = channels_last(net, self.device).eval()

    @torch.inference_mode()
    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        x = to_unit(frames).contiguous(memory_format=torch.channels_last)
        # On a CPU each frame passes alone, so that its repair does not depend on its batch.
        restored = torch.cat([self._net(part) for part in x.split(len(x) if x.is_cuda else 1)])
        return {"restored": to_levels(restored)}, state


def to_levels(image: Tensor) -> Tensor:
    """From [−1, 1] to whole numbers, 0 to 255."""
    return from_unit(image).round_().clamp_(0, 255)


def read_off(name: str, x: Tensor, repair: Repair) -> Tensor:
    """Returns one of the results of `Restorer.step` from the repair of `x`."""
    if name == "mask":
        return repair.mask_logit.sigmoid()
    if name == "confidence":
        assert repair.confidence is not None
        return repair.confidence
    image = on_black(x, repair.mask_logit) if name == "masked" else getattr(repair, name)
    return to_levels(image)
