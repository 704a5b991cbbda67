"""Regression as classification over bins."""

import torch
from torch import Tensor, nn


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


class TwoHot(nn.Module):
    """An odd number of bins, evenly spaced in symlog space from −`limit` to `limit`.

    Args:
        count: How many.
        limit: The symlog of the largest value.
        raw: Interpolates and averages values, as DreamerV3 does. TD-MPC2 does so to their symlogs.
    """

    bins: Tensor

    def __init__(self, count: int, limit: float, raw: bool) -> None:
        super().__init__()
        self.raw = raw
        half = torch.linspace(0, limit, count // 2 + 1)
        half = symexp(half) if raw else half
        self.register_buffer("bins", torch.cat([-half[1:].flip(0), half]), persistent=False)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Returns the cross-entropy of (..., bins) logits against (...) values."""
        y = (target if self.raw else symlog(target)).detach().float().contiguous()
        above = torch.bucketize(y, self.bins).clamp(1, len(self.bins) - 1)
        low = self.bins[above - 1]
        high = self.bins[above]
        share = ((y - low) / (high - low)).clamp(0, 1)
        log_p = logits.float().log_softmax(-1).gather(-1, torch.stack([above - 1, above], -1))
        return -torch.lerp(log_p[..., 0], log_p[..., 1], share)

    def mean(self, logits: Tensor) -> Tensor:
        """Returns the predicted values. Mirrored bins cancel first, so a uniform p gives 0."""
        p = logits.float().softmax(-1)
        middle = len(self.bins) // 2
        mean = ((p[..., middle + 1 :] - p[..., :middle].flip(-1)) * self.bins[middle + 1 :]).sum(-1)
        return mean if self.raw else symexp(mean)
