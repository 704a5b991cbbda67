"""Recording the PyTorch calls of a policy's step, and running them again with gradients.

So nothing need be known of the policy's classes, and none of its code runs during the fit.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

MAX_CALLS = 2000
_CELLS = (torch.gru_cell, torch.lstm_cell)
_LAYERS = (torch.conv2d, F.linear, *_CELLS)
_DETACHING = (torch.detach, Tensor.detach)


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that depends on the image. The image itself is number 0."""

    number: int


class _Call(NamedTuple):
    """`outputs` are slots, and `value` is the first of them as the policy computed it."""

    function: Callable[..., Any]
    arguments: Any
    outputs: Sequence[int]
    value: Tensor
    macs: int

    def run(self, values: dict[int, Tensor]) -> None:
        """Adds its outputs to `values`, each of which has a batch axis in front."""
        results = self._run_cell(values) if self.function in _CELLS else self._run_mapped(values)
        values.update(zip(self.outputs, results, strict=True))

    def _run_mapped(self, values: dict[int, Tensor]) -> list[Tensor]:
        def once(given: dict[int, Tensor]) -> list[Tensor]:
            args, kwargs = tree_map_only(_Slot, lambda slot: given[slot.number], self.arguments)
            return _tensors(self.function(*args, **kwargs))

        slots = [leaf.number for leaf in tree_leaves(self.arguments) if isinstance(leaf, _Slot)]
        return torch.vmap(once)({slot: values[slot] for slot in slots})

    def _run_cell(self, values: dict[int, Tensor]) -> list[Tensor]:
        """`vmap` has no rule for a recurrent cell, so the batch joins the cell's own."""
        (x, state, *weights), kwargs = self.arguments
        count = len(values[0])

        def rows(leaf: _Slot | Tensor) -> Tensor:
            if isinstance(leaf, _Slot):
                return values[leaf.number].flatten(0, 1)
            return leaf.repeat(count, 1)

        result = self.function(*tree_map(rows, (x, state)), *weights, **kwargs)
        return [one.unflatten(0, (count, -1)) for one in _tensors(result)]


class Recorder(TorchFunctionMode):
    """Keeps the input of each convolution, and all that follows from that of number `start`."""

    def __init__(self, start: int | None = None) -> None:
        super().__init__()
        self.images: list[Tensor] = []
        self.calls: list[_Call] = []
        self._start = start
        self._slots: dict[int, int] = {}
        self._held: list[Tensor] = []  # so that no id is used again

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d and args:
            if len(self.images) == self._start:
                self._hold(args[0])
            self.images.append(_copy(args[0]))
        inputs = _tensors((args, kwargs))
        if len(self.calls) == MAX_CALLS or not any(id(one) in self._slots for one in inputs):
            return func(*args, **kwargs)
        arguments = tree_map(self._stand_in, (args, kwargs))
        result = func(*args, **kwargs)
        if outputs := _tensors(result):
            function = torch.clone if func in _DETACHING else func
            slots, macs = [*map(self._hold, outputs)], _macs(func, inputs, outputs[0])
            self.calls.append(_Call(function, arguments, slots, _copy(outputs[0]), macs))
        return result

    def _hold(self, tensor: Tensor) -> int:
        self._slots[id(tensor)] = len(self._held)
        self._held.append(tensor)
        return len(self._held) - 1

    def _stand_in(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return _Slot(self._slots[id(leaf)]) if id(leaf) in self._slots else _copy(leaf)


class Tape:
    """A policy's network from an image on, as far as it runs again to the same values.

    All else stays as it was at that step: its memory, its other cameras, a robot's joints.

    Attributes:
        image: What its first convolution was given.
        macs: The multiplications that one image costs.
    """

    def __init__(self, image: Tensor, calls: Sequence[_Call]) -> None:
        self.image = image
        layers = _repeatable_layers(image, calls)
        self._calls = calls[: layers[-1] + 1] if layers else []
        last_conv = max((i for i in layers if calls[i].function is torch.conv2d), default=0)
        self._kept = [calls[i].outputs[0] for i in layers if i >= last_conv]
        self.macs = sum(call.macs for call in self._calls)

    def __call__(self, images: Tensor) -> list[Tensor]:
        """Maps a batch of images to (B, D) outputs of the last convolution and later layers."""
        values = {0: images.to(self.image)}
        for call in self._calls:
            call.run(values)
        return [values[slot].flatten(1).float() for slot in self._kept]


def _repeatable_layers(image: Tensor, calls: Sequence[_Call]) -> list[int]:
    """The places of the layers before the first call that samples, writes, or cannot be batched."""
    values, layers = {0: image[None].clone().requires_grad_()}, []
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        for number, call in enumerate(calls):
            call.run(values)
            value = values[call.outputs[0]][0]
            if call.function in _LAYERS and value.requires_grad:
                if (value - call.value).float().norm() > 0.02 * call.value.float().norm():
                    break
                layers.append(number)
    return layers


def _macs(function: Any, inputs: Sequence[Tensor], output: Tensor) -> int:
    if function in _CELLS:
        return sum(one.numel() for one in inputs)
    return output.numel() * (inputs[1][0].numel() if function in _LAYERS else 1)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _copy(tensor: Tensor) -> Tensor:
    """A constant that autograd can use. Weights are shared, as they may be large."""
    with torch.inference_mode(False):
        is_shared = isinstance(tensor, nn.Parameter) and not tensor.is_inference()
        return tensor.detach() if is_shared else tensor.detach().clone()
