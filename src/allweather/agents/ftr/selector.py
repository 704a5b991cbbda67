"""The selector, which tells the segments that matter, and its losses. N counts the segments."""

import math

import torch
from torch import Tensor, nn

from allweather.agents.blocks.distributions import Gaussian
from allweather.media.frames import Size

HEADS = 4
POOLINGS = 4
CLIP = 0.2


class Selector(nn.Module):
    """From (B, H, W, 3) uint8 frames and (B, N, H, W) masks to p, (B, N), and a value, (B,)."""

    def __init__(self, size: Size, channels: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Conv2d(3, channels, 3, 2, 1))
        for _ in range(POOLINGS):
            conv = nn.Conv2d(channels, channels, 3, padding=1)
            self.embed.extend([nn.ReLU(), conv, nn.MaxPool2d(2, ceil_mode=True)])
        cells = math.prod(math.ceil(side / 2 ** (1 + POOLINGS)) for side in size)
        self.embed.extend([nn.Flatten(), nn.Linear(channels * cells, width)])
        self.q, self.k, self.value_q, self.value_k = (
            nn.Linear(width, HEADS * width) for _ in "qkqk"
        )
        self.value_v = nn.Linear(width, width)
        self.value = nn.Linear(width, 1)

    def forward(self, frames: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        images = torch.cat([frames[:, None], frames[:, None] * masks[..., None]], 1)
        embedded = self.embed(images.flatten(0, 1).movedim(-1, 1) / 255)
        whole, segments = embedded.unflatten(0, images.shape[:2]).split([1, masks.shape[1]], 1)
        p = scores(self.q(whole), self.k(segments)).sigmoid() * is_filled(masks)
        attention = scores(self.value_q(whole), self.value_k(segments)).softmax(1)
        return p, self.value((attention[..., None] * self.value_v(segments)).sum(1))[:, 0]


def scores(query: Tensor, keys: Tensor) -> Tensor:
    """The mean over heads of q·k/√D, from (B, 1, heads·D) and (B, N, heads·D)."""
    return (query * keys).sum(2) / (HEADS * math.sqrt(keys.shape[2] / HEADS))


def is_filled(masks: Tensor) -> Tensor:
    """(B, N): which segments are not padding."""
    return masks.flatten(2).any(2)


def log_prob(p: Tensor, choice: Tensor, filled: Tensor, noise: float) -> Tensor:
    """The log density, (B,), of a choice as it was drawn, before its threshold."""
    each = Gaussian(p[..., None], torch.full_like(p[..., None], noise)).log_prob(choice[..., None])
    return (each * filled).sum(1)


def label_loss(p: Tensor, labels: Tensor) -> Tensor:
    """Wants p above 0.6 for what is labelled true, and under 0.4 for the rest."""
    return torch.where(labels, 0.6 - p, p - 0.4).relu().mean()


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor) -> Tensor:
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor) -> Tensor:
    clipped = old_value + (value - old_value).clamp(-CLIP, CLIP)
    return torch.maximum((value - target).square(), (clipped - target).square()).mean() / 2
