"""Small networks and operations on them."""

import copy
import math
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Net = TypeVar("Net", bound=nn.Module)


class Output(nn.Linear):
    """A last layer, which keeps float32: bfloat16 rounds a value of 150 to a whole number."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def relu_mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Two hidden layers."""
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, Output(width, outputs))


def trunk(inputs: int, width: int) -> nn.Sequential:
    """Squeezes an encoder's features into [−1, 1]."""
    return nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width), nn.Tanh())


class TwinQ(nn.Module):
    """Two Q networks on one trunk. Returns both values, (2, B)."""

    def __init__(self, features: int, trunk_width: int, action_size: int, width: int) -> None:
        super().__init__()
        self.trunk = trunk(features, trunk_width)
        self.heads = nn.ModuleList(relu_mlp(trunk_width + action_size, width, 1) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        x = torch.cat([self.trunk(features), action], dim=-1)
        return torch.stack([head(x)[:, 0] for head in self.heads])


def orthogonal(module: nn.Module) -> None:
    """For `apply`: orthogonal weights, with a gain of √2 in convolutions, and zero biases."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(module.weight, math.sqrt(2) if isinstance(module, nn.Conv2d) else 1)
        assert module.bias is not None
        nn.init.zeros_(module.bias)


def frozen_copy(net: Net) -> Net:
    """Returns a target network."""
    return copy.deepcopy(net).requires_grad_(False)


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, rate: float) -> None:
    """Moves a target network towards its source."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), rate)


def gaussian_sample(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """Returns reparameterised samples, (..., A), and their log densities, (...)."""
    noise = torch.randn_like(mean)
    log_density = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    return mean + log_std.exp() * noise, log_density.sum(-1)


def squashed_sample(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """Likewise, after a tanh."""
    u, log_density = gaussian_sample(mean, log_std)
    log_tanh_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))
    return u.tanh(), log_density - log_tanh_slope.sum(-1)
