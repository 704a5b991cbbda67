"""Diagonal Gaussians. Unlike `torch.distributions`, they never read a tensor on the host."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Gaussian(NamedTuple):
    """A distribution over the last axis."""

    mean: Tensor
    std: Tensor

    def sample(self) -> Tensor:
        return self.mean + self.std * torch.randn_like(self.mean)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, x: Tensor) -> Tensor:
        noise = (x - self.mean) / self.std
        return (-0.5 * noise**2 - self.std.log() - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.std.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    def detach(self) -> "Gaussian":
        return Gaussian(self.mean.detach(), self.std.detach())


def kl(q: Gaussian, p: Gaussian) -> Tensor:
    """Returns KL(q ‖ p)."""
    ratio = (q.std / p.std).square()
    return 0.5 * (ratio + ((q.mean - p.mean) / p.std).square() - 1 - ratio.log()).sum(-1)


def mean_and_log_std(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Reads an actor's (..., 2·A) outputs as SAC does, with the log deviation in [−10, 2]."""
    mean, raw = outputs.chunk(2, dim=-1)
    return mean, -10 + 6 * (raw.tanh() + 1)


def gaussian_sample(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """Returns reparameterised samples, (..., A), and their log densities, (...)."""
    noise = torch.randn_like(mean)
    log_prob = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    return mean + log_std.exp() * noise, log_prob.sum(-1)


def squashed_sample(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tanh of reparameterised samples, (..., A), and its log densities, (...)."""
    u, log_prob = gaussian_sample(mean, log_std)
    log_tanh_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))
    return u.tanh(), log_prob - log_tanh_slope.sum(-1)
