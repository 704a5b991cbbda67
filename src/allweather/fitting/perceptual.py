"""A loss on the features of a small frozen network, for a fit that has no policy to keep.

A repair can gain PSNR by smoothing, and lose what a downstream model reads. This network has learnt
to copy the first layers of a ResNet-18 (scripts/distil_features.py), at a tenth of their cost.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.mender import Mended
from allweather.compute.devices import autocast, channels_last
from allweather.compute.weights import Weights, shipped_files
from allweather.fitting.streams import Step, Streams

WIDTHS = (16, 32, 64, 96)


class FeatureNet(nn.Module):
    """From (B, 3, H, W) in [−1, 1] to maps at an eighth and at a sixteenth of the size."""

    def __init__(self) -> None:
        super().__init__()
        first, second, third, fourth = WIDTHS
        self.near = nn.Sequential(
            nn.Conv2d(3, first, 5, 2, 2),
            nn.ReLU(),
            *_halving(first, second),
            *_halving(second, third),
        )
        self.far = nn.Sequential(*_halving(third, fourth))
        self.heads = nn.ModuleList([nn.Conv2d(third, 128, 1), nn.Conv2d(fourth, 256, 1)])

    def forward(self, x: Tensor) -> list[Tensor]:
        near = self.near(x.contiguous(memory_format=torch.channels_last))
        return [head(h) for head, h in zip(self.heads, (near, self.far(near)), strict=True)]


def _halving(inputs: int, width: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, width, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, 1, 1),
        nn.ReLU(),
    ]


def feature_distance(ours: list[Tensor], true: list[Tensor]) -> Tensor:
    """The cosine distance at each place of each map, averaged to (B,)."""
    pairs = zip(ours, true, strict=True)
    similar = [F.cosine_similarity(a.float(), b.float()).mean((1, 2)) for a, b in pairs]
    return 1 - torch.stack(similar).mean(0)


class PerceptualLoss:
    """An `ExtraLoss`: `weight` times the distance of a repair's features from the clean frame's."""

    def __init__(self, weight: float, device: torch.device) -> None:
        with torch.random.fork_rng(devices=[]):
            net = FeatureNet()
        Weights.load(shipped_files("features")["resnet"], "features").fill(net)
        self._net = channels_last(net, device).requires_grad_(False)
        self._weight = weight

    def __call__(self, streams: Streams, step: Step, mended: Mended) -> Tensor:
        with autocast(step.batch.x.device):
            ours, true = self._net(mended.repair.restored), self._net(step.batch.clean)
        return self._weight * feature_distance(ours, true)
