"""Where an operator gets its random numbers."""

import abc
from collections.abc import Sequence

import torch
from torch import Tensor


class Draws(abc.ABC):
    """Random numbers for a batch of B frames. Each method returns (B, *shape) float32."""

    @abc.abstractmethod
    def uniform(self, *shape: int) -> Tensor:
        """Draws from U[0, 1)."""

    @abc.abstractmethod
    def normal(self, *shape: int) -> Tensor:
        """Draws from N(0, 1)."""


class StreamDraws(Draws):
    """A CPU generator for each frame, so that no frame depends on what else is in its batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def uniform(self, *shape: int) -> Tensor:
        return torch.stack([torch.rand(shape, generator=g) for g in self._generators])

    def normal(self, *shape: int) -> Tensor:
        return torch.stack([torch.randn(shape, generator=g) for g in self._generators])


class BatchDraws(Draws):
    """One generator for the whole batch, on any device: the quick form, for training."""

    def __init__(self, generator: torch.Generator, batch: int) -> None:
        self._generator, self._batch = generator, batch

    def uniform(self, *shape: int) -> Tensor:
        g = self._generator
        return torch.rand((self._batch, *shape), generator=g, device=g.device)

    def normal(self, *shape: int) -> Tensor:
        g = self._generator
        return torch.randn((self._batch, *shape), generator=g, device=g.device)
