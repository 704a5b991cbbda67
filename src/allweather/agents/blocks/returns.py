"""Targets for critics. Row t holds the reward that arrived with observation t."""

import torch
from torch import Tensor

from allweather.agents.base import Batch


def n_step_return(
    rewards: Tensor, valid: Tensor, terminated: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """Returns the discounted sum of (B, n) rewards, and the weight of the value that follows it.

    A window that runs off its episode is shorter. It bootstraps unless the episode terminated.
    """
    discounts = gamma ** torch.arange(rewards.shape[1], device=rewards.device)
    return (rewards * valid * discounts).sum(1), gamma ** valid.sum(1) * ~terminated[:, -1]


def n_step_transition(batch: Batch, stack: int, gamma: float) -> tuple[Tensor, ...]:
    """Returns `obs, action, reward, discount, next_obs`, with `next_obs` up to n steps later.

    It reads windows of `stack` + n rows, which `self.window = (stack - 1, n)` asks for.
    """
    frames = batch["frames"]
    rewards, valid, terminated = (batch[k][:, stack:] for k in ("rewards", "valid", "terminated"))
    reward, discount = n_step_return(rewards, valid, terminated, gamma)
    rows = valid.sum(1, keepdim=True) + torch.arange(stack, device=frames.device)
    next_obs = frames[torch.arange(len(frames), device=frames.device)[:, None], rows]
    return frames[:, :stack], batch["actions"][:, stack], reward, discount, next_obs


def lambda_returns(
    reward: Tensor, discount: Tensor, value: Tensor, return_lambda: Tensor | float
) -> Tensor:
    """Returns R_t = r_{t+1} + d_{t+1}·[(1 − λ_{t+1})·v_{t+1} + λ_{t+1}·R_{t+1}], with R_T = v_T.

    The inputs are (B, T + 1), and the result is (B, T).
    """
    carried = discount * return_lambda
    immediate = reward + (discount - carried) * value
    returns = [value[:, -1]]
    for t in range(value.shape[1] - 1, 0, -1):
        returns.append(torch.addcmul(immediate[:, t], carried[:, t], returns[-1]))
    return torch.stack(returns[:0:-1], dim=1)


def percentile_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the 5th and the 95th percentile. `torch.quantile` would wait for the host."""
    ordered = x.detach().flatten().float().sort().values
    last = len(ordered) - 1
    low, high = (
        ordered[int(place)].lerp(ordered[min(int(place) + 1, last)], place % 1)
        for place in (0.05 * last, 0.95 * last)
    )
    return low, high
