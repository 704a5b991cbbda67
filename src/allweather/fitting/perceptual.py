"""A loss on the first layers of a ResNet-18, for a fit that has no policy to keep.

A repair can gain PSNR by smoothing, and lose what a downstream model reads.
"""

from collections.abc import Mapping

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from allweather.adapter.models.mender import Mended
from allweather.adapter.runtime import find_file
from allweather.compute.devices import autocast
from allweather.fitting.streams import Step, Streams

RESNET = "hf:timm/resnet18.a1_in1k/model.safetensors"
BLOCKS = ("layer1.0", "layer1.1", "layer2.0", "layer2.1", "layer3.0")
CROP = 112


def feature_distance(ours: list[Tensor], true: list[Tensor]) -> Tensor:
    """The cosine distance at each place of (B, C, H, W) maps, averaged over each and then all."""
    similar = [F.cosine_similarity(a.float(), b.float()) for a, b in zip(ours, true, strict=True)]
    return torch.stack([1 - one.mean() for one in similar]).mean()


class PerceptualLoss:
    """An `ExtraLoss`: `weight` times the distance of features, on a crop of every other frame."""

    def __init__(self, weight: float) -> None:
        self._weight = weight
        self._tensors: Mapping[str, Tensor] = load_file(find_file(RESNET))
        self._folded: dict[str, tuple[Tensor, Tensor]] = {}

    def __call__(self, streams: Streams, step: Step, mended: Mended) -> Tensor:
        spare = max(streams.size[0] - CROP, 0) + 2
        top, left = int(step.rows.sum()) % spare, int(step.rows.prod()) % spare
        images = mended.repair.restored[top % 2 :: 2], step.batch.clean[top % 2 :: 2]
        with autocast(step.batch.x.device):
            ours, true = (self._features(x[..., top:, left:][..., :CROP, :CROP]) for x in images)
        return self._weight * feature_distance(ours, true)

    def _features(self, x: Tensor) -> list[Tensor]:
        x = (2.2 * x + 0.22).contiguous(memory_format=torch.channels_last)  # ImageNet's scale
        h, found = F.max_pool2d(self._conv(x, "conv1", "bn1", 2).relu(), 3, 2, 1), []
        for name in BLOCKS:
            halves = f"{name}.downsample.0.weight" in self._tensors
            inner = self._conv(h, f"{name}.conv1", f"{name}.bn1", 1 + halves).relu()
            if halves:
                h = self._conv(h, f"{name}.downsample.0", f"{name}.downsample.1", 2)
            h = (h + self._conv(inner, f"{name}.conv2", f"{name}.bn2", 1)).relu()
            found.append(h)
        return found[-2:]

    def _conv(self, x: Tensor, conv: str, norm: str, stride: int) -> Tensor:
        if conv not in self._folded:
            parts = ("running_mean", "running_var", "weight", "bias")
            mean, variance, gain, shift = (self._tensors[f"{norm}.{part}"] for part in parts)
            weight, bias = torch.nn.utils.fuse_conv_bn_weights(
                self._tensors[f"{conv}.weight"], None, mean, variance, 1e-5, gain, shift
            )
            kernel = weight.detach().to(x.device, memory_format=torch.channels_last)
            self._folded[conv] = kernel, bias.detach().to(x.device)
        kernel, shift = self._folded[conv]
        return F.conv2d(x, kernel, shift, stride, kernel.shape[-1] // 2)
