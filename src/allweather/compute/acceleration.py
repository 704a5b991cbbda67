"""Speed-ups: bfloat16, compiled cells, and CUDA graphs, which replay kernels without Python."""

import contextlib
import functools
import gc
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from allweather.compute.devices import has_bfloat16
from allweather.core.machine import gc_paused

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Precision = Literal["float32", "bfloat16"]

_WARM_UP_CALLS = 3
_MAX_GRAPHS = 8
# A process may have one capture under way at a time, and a graph has one set of buffers.
_LOCK = threading.RLock()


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
    def choose(
        cls,
        device: torch.device,
        eager: bool = False,
        precision: Precision | None = None,
        published: Precision = "float32",
    ) -> "Acceleration":
        """Turns on what works on a GPU, unless `eager`, and nothing on another device.

        The precision is the one that is named, or else the agent's `published` one.
        """
        if device.type != "cuda":
            return cls()
        if eager or is_eager():
            return cls(precision == "bfloat16" and has_bfloat16(device))
        bfloat16 = (precision or published) == "bfloat16" and has_bfloat16(device)
        return cls(bfloat16, "inductor", graphs=True)

    def compile(self, cells: Iterable[nn.Module], device: torch.device) -> None:
        """Compiles modules if this machine can: in place, so that weights keep their names."""
        if self.compiler and can_compile(self.compiler, device):
            for cell in cells:
                cell.compile(backend=self.compiler, dynamic=False, fullgraph=True)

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


def is_eager() -> bool:
    """Whether the user has turned compiling and CUDA graphs off, in inference too."""
    return os.environ.get("ALLWEATHER_EAGER", "") not in ("", "0")


@functools.cache
def can_compile(compiler: str, device: torch.device) -> bool:
    """Tries a tiny function. That fails without Triton or a C compiler, and on an old card."""
    try:
        torch.compile(lambda x: x.sin() + 1, backend=compiler)(torch.ones(2, device=device))
    except Exception as error:  # noqa: BLE001 (each backend has error types of its own)
        log.warning("Compiling fails here (%s), so the networks run uncompiled.", _headline(error))
        return False
    return True


class Graphed(Generic[Result]):
    """Calls `function` through a CUDA graph for each set of input shapes, or directly on a CPU.

    The function must not read tensor values on the host, and must bear being called a few extra
    times. Threads may share it: each call returns copies of the graph's outputs.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self._graphs: dict[object, tuple[list[Tensor], torch.cuda.CUDAGraph, Result]] = {}
        self._has_failed = False
        self._last_call: Any = None  # an event, after which the graphs' buffers are free

    def __call__(self, *inputs: Tensor) -> Result:
        if not inputs[0].is_cuda or self._has_failed or is_eager():
            return self._function(*inputs)
        key = tuple((t.shape, t.dtype) for t in inputs)
        with _LOCK, torch.cuda.device(inputs[0].device):
            if key not in self._graphs and not self._record(key, inputs):
                self._has_failed = True
                return self._function(*inputs)
            slots, graph, result = self._graphs[key]
            stream = torch.cuda.current_stream()
            if self._last_call:  # it may have been on another thread's stream
                stream.wait_event(self._last_call)
            for slot, tensor in zip(slots, inputs, strict=True):
                slot.copy_(tensor)
            graph.replay()
            result = tree_map_only(Tensor, Tensor.clone, result)
            self._last_call = stream.record_event()
        return result

    def _record(self, key: object, inputs: Sequence[Tensor]) -> bool:
        if len(self._graphs) == _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        # Slots made in a caller's inference mode could not be refilled outside it. The extra calls
        # must not use up the caller's random numbers.
        with torch.inference_mode(False), torch.random.fork_rng([inputs[0].device]):
            slots = [t.clone() for t in inputs]
            side = torch.cuda.Stream()
            with _on(side):
                for _ in range(_WARM_UP_CALLS):
                    self._function(*slots)
            if captured := _capture(lambda: self._function(*slots), side):
                self._graphs[key] = slots, *captured
        return captured is not None


class GraphedUpdate(Generic[Result]):
    """Like `Graphed`, for a function of named CUDA tensors that must run once for each call.

    The first calls run eagerly, and serve as the warm-up. So do all, if the capture fails.
    Shapes must stay the same.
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
            if self._calls == _WARM_UP_CALLS + 1:
                with _LOCK:
                    self._captured = _capture(lambda: self._function(self._slots), self._side)
            if self._captured is None:
                with _on(self._side), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*capturable=True")
                    return self._function(self._slots)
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
) -> tuple[torch.cuda.CUDAGraph, Result] | None:
    """Records a call's kernels without running them, or says why not and returns None.

    Freeing an old graph meanwhile would fail. Other threads may go on using CUDA.
    """
    graph = torch.cuda.CUDAGraph()
    gc.collect()
    try:
        recording = torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local")
        # A failed capture does not put the stream back by itself.
        with gc_paused(), torch.cuda.stream(side), recording:
            return graph, call()
    except RuntimeError as error:
        log.warning(
            "A CUDA graph could not be captured (%s), so this runs eagerly.", _headline(error)
        )
        return None


def _headline(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
