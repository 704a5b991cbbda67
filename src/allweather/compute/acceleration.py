"""Speed-ups: bfloat16, compiled cells, and CUDA graphs, which replay kernels without Python."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from allweather.compute.devices import has_bfloat16
from allweather.core.machine import gc_paused

Result = TypeVar("Result")

_WARM_UP_CALLS = 3
_MAX_GRAPHS = 8


@dataclass(frozen=True)
class Acceleration:
    """Which of an agent's speed-ups are on. With none, this is eager mode in float32.

    Attributes:
        bfloat16: Networks compute in bfloat16. Distributions and optimisers keep float32.
        compiler: The backend of `torch.compile` for recurrent cells and conv stacks.
        graphs: Updating and acting each replay a CUDA graph.
    """

    bfloat16: bool = False
    compiler: str | None = None
    graphs: bool = False

    @classmethod
    def choose(cls, device: torch.device, eager: bool = False) -> "Acceleration":
        """Turns everything on for a GPU, unless `eager`, and nothing for a CPU."""
        if eager or device.type != "cuda":
            return cls()
        from torch.utils._triton import has_triton

        return cls(has_bfloat16(device), "inductor" if has_triton() else None, graphs=True)

    @contextlib.contextmanager
    def computing(self, device: torch.device) -> Iterator[None]:
        """Runs a block at this precision."""
        with contextlib.ExitStack() as stack:
            if self.bfloat16:
                # A cached cast would outlive an optimiser's step, and breaks a CUDA graph.
                cast = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
                stack.enter_context(cast)
            if self.compiler:
                # A cell is compiled for each batch size, with and without gradients.
                stack.enter_context(torch._dynamo.config.patch(cache_size_limit=64))
            yield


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
