"""The Gaussian recurrent state-space model. A world model has one cell for each of its blocks."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.blocks.distributions import Gaussian
from allweather.agents.blocks.layers import Mlp, elu_layer

MIN_STD = 0.1


def to_gaussian(outputs: Tensor) -> Gaussian:
    """Reads a head's (..., 2·S) outputs."""
    mean, raw = outputs.chunk(2, dim=-1)
    return Gaussian(mean, F.softplus(raw) + MIN_STD)


class Latent(NamedTuple):
    """One block at one or more steps: h, and s with the distribution that it was drawn from."""

    h: Tensor
    s: Tensor
    mean: Tensor
    std: Tensor

    @classmethod
    def sample(cls, h: Tensor, outputs: Tensor) -> "Latent":
        """Samples s from a head's outputs."""
        mean, std = to_gaussian(outputs)
        return cls(h, torch.addcmul(mean, std, torch.randn_like(mean)), mean, std)

    @property
    def gaussian(self) -> Gaussian:
        return Gaussian(self.mean, self.std)


Latents = Mapping[str, Latent]


def features(latents: Latents, names: Iterable[str]) -> Tensor:
    """Joins h and s of the named blocks."""
    return torch.cat([part for name in names for part in latents[name][:2]], dim=-1)


def stack_steps(steps: Iterable[Latents]) -> Latents:
    """Turns steps of (B, ...) into (B, T, ...)."""
    listed = list(steps)
    columns = {name: zip(*(step[name] for step in listed), strict=True) for name in listed[0]}
    return {
        name: Latent(*(torch.stack(c, dim=1) for c in parts)) for name, parts in columns.items()
    }


def map_latents(latents: Latents, function: Callable[[Tensor], Tensor]) -> Latents:
    return {name: Latent(*map(function, block)) for name, block in latents.items()}


def between(latents: Latents, start: int | None, stop: int | None) -> Latents:
    """Slices the steps of (B, T, ...)."""
    return map_latents(latents, lambda x: x[:, start:stop])


class Cell(nn.Module):
    """Steps one block's h on, and holds the prior of its s.

    Args:
        deter: The size of h.
        stoch: The size of s.
        inputs: The size of what drives h.
        input_layers: Layers between that and the GRU.
        width: Units in the prior's hidden layer. The default is `deter`.
        context: The size of what the prior reads beside h.
    """

    def __init__(
        self,
        deter: int,
        stoch: int,
        inputs: int,
        *,
        input_layers: int = 1,
        width: int | None = None,
        context: int = 0,
    ) -> None:
        super().__init__()
        self.sizes = deter, stoch
        self.drive = nn.Sequential()
        for size in [inputs] + [deter] * (input_layers - 1):
            self.drive.extend(elu_layer(size, deter))
        self.gru = nn.GRUCell(deter, deter)
        self.prior = Mlp(deter + context, width or deter, 1, 2 * stoch)

    def forward(self, h: Tensor, *inputs: Tensor) -> Tensor:
        x = self.drive(torch.cat(inputs, dim=-1))
        # The GRU is spelt out, because torch.compile cannot trace its fused CUDA kernel.
        gru = self.gru
        x_reset, x_keep, x_new = F.linear(x, gru.weight_ih, gru.bias_ih).float().chunk(3, dim=-1)
        h_reset, h_keep, h_new = F.linear(h, gru.weight_hh, gru.bias_hh).float().chunk(3, dim=-1)
        new = torch.addcmul(x_new, (x_reset + h_reset).sigmoid(), h_new).tanh()
        return torch.lerp(new, h, (x_keep + h_keep).sigmoid())

    def zeros(self, count: int, device: torch.device) -> Latent:
        """The latent before an episode's first frame."""
        deter, stoch = self.sizes
        return Latent(*(torch.zeros(count, size, device=device) for size in (deter, *[stoch] * 3)))
