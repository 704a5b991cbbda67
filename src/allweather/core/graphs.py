"""CUDA graphs: replaying a function's kernels without launching each from Python."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

_WARM_UP_CALLS = 3
_MAX_GRAPHS = 8


class Graphed(Generic[Result]):
    """Calls `function` through a CUDA graph for each set of input shapes, or directly on a CPU.

    The function must not read tensor values on the host, and must bear being called a few extra
    times. On a GPU, the next call overwrites the tensors that it returned.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor], Result]] = {}

    def __call__(self, *inputs: Tensor) -> Result:
        if not inputs[0].is_cuda:
            return self._function(*inputs)
        key = tuple((t.shape, t.dtype) for t in inputs)
        with torch.cuda.device(inputs[0].device):
            if key not in self._graphs:
                if len(self._graphs) == _MAX_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]
                # Slots made in a caller's inference mode could not be refilled outside it.
                with torch.inference_mode(False):
                    self._graphs[key] = self._capture([t.clone() for t in inputs])
            graph, slots, result = self._graphs[key]
            for slot, tensor in zip(slots, inputs, strict=True):
                slot.copy_(tensor)
            graph.replay()
        return result

    def _capture(self, slots: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Result]:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                self._function(*slots)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            result = self._function(*slots)
        return graph, slots, result
