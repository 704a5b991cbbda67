"""Where an operator gets its random numbers, and what it may know of earlier frames."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from allweather.core.seeds import derive_seed


class Draws:
    """Random numbers for a batch of B frames, of which each generator serves `frames_each`.

    One generator for the whole batch, on any device, is the quick form, for training.

    Attributes:
        elapsed: The steps since the operator became active. For independent frames, 0.
        previous: The frames that the last step gave. For independent frames, None.
    """

    elapsed = 0.0
    previous: Tensor | None = None

    def __init__(self, generators: Sequence[torch.Generator], frames_each: int) -> None:
        self._generators = generators
        self._frames_each = frames_each

    def uniform(self, *shape: int) -> Tensor:
        """Draws (B, *shape) float32 from U[0, 1)."""
        size = self._frames_each, *shape
        return _cat([torch.rand(size, generator=g, device=g.device) for g in self._generators])

    def normal(self, *shape: int) -> Tensor:
        """Draws (B, *shape) float32 from N(0, 1)."""
        size = self._frames_each, *shape
        return _cat([torch.randn(size, generator=g, device=g.device) for g in self._generators])

    def poisson(self, rates: Tensor) -> Tensor:
        """Draws a count for each of (B, ...) rates."""
        return _cat(list(map(torch.poisson, rates.split(self._frames_each), self._generators)))

    def held(self, make: Callable[..., Tensor], *args: Hashable) -> Tensor:
        """Returns `make(draws, *args)`: in a sequence, the same while the operator stays active."""
        return make(self, *args)


class StreamDraws(Draws):
    """A CPU generator for each frame, so that no frame depends on what else is in its batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__([torch.Generator().manual_seed(seed) for seed in seeds], frames_each=1)

    def poisson(self, rates: Tensor) -> Tensor:
        # NumPy's sampler is several times quicker than PyTorch's on a CPU.
        rngs = map(np.random.default_rng, (2**24 * self.uniform(4)).long().tolist())
        counts = [rng.poisson(rate) for rng, rate in zip(rngs, rates.numpy(), strict=True)]
        return _cat([torch.from_numpy(count).float()[None] for count in counts])


class SegmentDraws(StreamDraws):
    """The draws of one sequence, from when an operator becomes active until it gives way."""

    def __init__(self, seed: int) -> None:
        super().__init__([seed])
        self._seed = seed
        self._layouts: dict[Any, Tensor] = {}

    def held(self, make: Callable[..., Tensor], *args: Hashable) -> Tensor:
        if (make, args) not in self._layouts:
            self._layouts[make, args] = make(StreamDraws([derive_seed(self._seed, "held")]), *args)
        return self._layouts[make, args]


def uniform(draw: Draws, count: int) -> Tensor:
    """A layout for `Draws.held`: `count` numbers from U[0, 1), as (count, B, 1, 1, 1)."""
    return draw.uniform(count, 1, 1, 1).transpose(0, 1)


def _cat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)  # one part needs no copy
