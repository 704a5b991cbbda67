"""The agents' speed-ups: bfloat16, compiled cells and CUDA graphs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from allweather.compute.devices import has_bfloat16
from allweather.compute.graphs import Graphed, GraphedUpdate

Result = TypeVar("Result")

# A cell is compiled for each batch size, with and without gradients.
_VARIANTS_OF_A_CELL = 64


@dataclass(frozen=True)
class Acceleration:
    """Which speed-ups are on. With none, this is eager mode in float32.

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
                limit = torch._dynamo.config.patch(cache_size_limit=_VARIANTS_OF_A_CELL)
                stack.enter_context(limit)
            yield

    def compile(self, cells: Iterable[nn.Module]) -> None:
        """Compiles modules in place, which leaves the names of their weights as they are."""
        for cell in cells if self.compiler else ():
            cell.compile(backend=self.compiler, dynamic=False, fullgraph=True)

    def graph(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Wraps a function of tensors that changes nothing."""
        return Graphed(function) if self.graphs else function

    def graph_update(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Wraps a function of named tensors that changes weights."""
        return GraphedUpdate(function) if self.graphs else function
