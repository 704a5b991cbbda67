"""CUDA graphs: replaying a function's kernels without launching each from Python."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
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
        with _side_stream() as side:
            for _ in range(_WARM_UP_CALLS):
                self._function(*slots)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            result = self._function(*slots)
        return graph, slots, result


class GraphedUpdate(Generic[Result]):
    """Like `Graphed`, for a function of named CUDA tensors that must run once for each call.

    The first calls run eagerly, and serve as the warm-up. Shapes must stay the same.
    """

    def __init__(self, function: Callable[[Mapping[str, Tensor]], Result]) -> None:
        self._function, self._calls = function, 0
        self._captured: tuple[torch.cuda.CUDAGraph, dict[str, Tensor], Result] | None = None

    def __call__(self, inputs: Mapping[str, Tensor]) -> Result:
        self._calls += 1
        with torch.cuda.device(next(iter(inputs.values())).device):
            if self._calls <= _WARM_UP_CALLS:
                with _side_stream():
                    return self._function(inputs)
            if self._captured is None:
                slots = {name: tensor.clone() for name, tensor in inputs.items()}
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):  # records the kernels without running them
                    self._captured = graph, slots, self._function(slots)
            graph, slots, result = self._captured
            for name, slot in slots.items():
                slot.copy_(inputs[name])
            graph.replay()
        return result


@contextlib.contextmanager
def _side_stream() -> Iterator[torch.cuda.Stream]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield side
    torch.cuda.current_stream().wait_stream(side)
