"""MPPI: planning by refitting a Gaussian to the best of many sequences of actions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

TEMPERATURE = 0.5
MIN_STD = 0.05
MAX_STD = 2.0


class Plan(NamedTuple):
    """The first action of one elite, (B, A), and the last Gaussian, (B, horizon, A) each."""

    action: Tensor
    mean: Tensor
    std: Tensor


def mppi(
    score: Callable[[Tensor], Tensor],
    mean: Tensor,
    proposals: Tensor,
    iterations: int,
    samples: int,
    elites: int,
) -> Plan:
    """Plans for each member of a batch.

    Args:
        score: Maps (B, N, horizon, A) sequences to their (B, N) returns.
        mean: (B, horizon, A): where the search starts.
        proposals: (B, P, horizon, A): sequences that are among the samples in every iteration.
        iterations: How often the Gaussian is refitted.
        samples: N.
        elites: How many of the best it is fitted to.
    """
    std = torch.full_like(mean, MAX_STD)
    member = torch.arange(len(mean), device=mean.device)
    shape = len(mean), samples - proposals.shape[1], *mean.shape[1:]
    for _ in range(iterations):
        drawn = mean[:, None] + std[:, None] * torch.randn(shape, device=mean.device)
        candidates = torch.cat([proposals, drawn.clamp(-1, 1)], dim=1)
        returns, best = score(candidates).nan_to_num(0).topk(elites, dim=1)
        elite = candidates[member[:, None], best]
        weight = (TEMPERATURE * returns).softmax(1)
        mean = (weight[..., None, None] * elite).sum(1)
        variance = (weight[..., None, None] * (elite - mean[:, None]).square()).sum(1)
        std = variance.sqrt().clamp(MIN_STD, MAX_STD)
    chosen = (weight / torch.empty_like(weight).exponential_()).argmax(1)
    return Plan(elite[member, chosen, 0], mean, std)
