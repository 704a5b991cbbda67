"""CUDA graphs: replaying a function's kernels without launching each from Python."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

from allweather.core.machine import gc_paused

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
        self._graphs: dict[object, tuple[list[Tensor], torch.cuda.CUDAGraph, Result]] = {}

    def __call__(self, *inputs: Tensor) -> Result:
        if not inputs[0].is_cuda:
            return self._function(*inputs)
        key = tuple((t.shape, t.dtype) for t in inputs)
        device = inputs[0].device
        with torch.cuda.device(device):
            if key not in self._graphs:
                if len(self._graphs) == _MAX_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]
                # Slots made in a caller's inference mode could not be refilled outside it. The
                # extra calls must not use up the caller's random numbers.
                with torch.inference_mode(False), torch.random.fork_rng([device]):
                    slots = [t.clone() for t in inputs]
                    side = torch.cuda.Stream()
                    with _on(side):
                        for _ in range(_WARM_UP_CALLS):
                            self._function(*slots)
                    self._graphs[key] = slots, *_capture(lambda: self._function(*slots), side)
            slots, graph, result = self._graphs[key]
            for slot, tensor in zip(slots, inputs, strict=True):
                slot.copy_(tensor)
            graph.replay()
        return result


class GraphedUpdate(Generic[Result]):
    """Like `Graphed`, for a function of named CUDA tensors that must run once for each call.

    The first calls run eagerly, and serve as the warm-up. Shapes must stay the same.
    """

    def __init__(self, function: Callable[[Mapping[str, Tensor]], Result]) -> None:
        self._function = function
        self._calls = 0
        self._captured: tuple[torch.cuda.CUDAGraph, Result] | None = None

    def __call__(self, inputs: Mapping[str, Tensor]) -> Result:
        self._calls += 1
        with torch.cuda.device(next(iter(inputs.values())).device):
            if self._calls == 1:
                # The warm-up uses these too: other strides would compile again, mid-capture.
                self._slots = {name: tensor.clone() for name, tensor in inputs.items()}
                self._side = torch.cuda.Stream()
            for name, slot in self._slots.items():
                slot.copy_(inputs[name])
            if self._calls <= _WARM_UP_CALLS:
                with _on(self._side), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*capturable=True")
                    return self._function(self._slots)
            if self._captured is None:
                self._captured = _capture(lambda: self._function(self._slots), self._side)
            graph, result = self._captured
            graph.replay()
        return result


@contextlib.contextmanager
def _on(side: torch.cuda.Stream) -> Iterator[None]:
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.current_stream().wait_stream(side)


def _capture(
    call: Callable[[], Result], side: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Records a call's kernels without running them. Freeing an old graph meanwhile would fail."""
    graph = torch.cuda.CUDAGraph()
    gc.collect()
    with gc_paused(), torch.cuda.graph(graph, stream=side):
        return graph, call()
