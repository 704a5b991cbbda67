"""Fits the adapter `general`, with a further loss through the first layers of a ResNet-18.

    python scripts/fit_general.py general.h5 runs/general --minutes 50

The ResNet is timm's resnet18.a1_in1k (Apache-2.0), from the Hugging Face Hub.
"""

import argparse
import dataclasses
import logging
import shlex
import sys

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from allweather.adapter.models.mender import Mended
from allweather.compute.devices import autocast
from allweather.core.provenance import COMMAND
from allweather.fitting.streams import Step, Streams
from allweather.workflows import fit

WEIGHT = 4.0
CROP = 112
BLOCKS = ("layer1.0", "layer1.1", "layer2.0", "layer2.1", "layer3.0")


class FeatureLoss:
    """The cosine distance of features at each place, on a crop of every other frame."""

    def __init__(self) -> None:
        self._weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        self._folded: dict[str, tuple[Tensor, Tensor]] = {}

    def __call__(self, streams: Streams, step: Step, mended: Mended) -> Tensor:
        spare = max(streams.size[0] - CROP, 0) + 2
        top, left = int(step.rows.sum()) % spare, int(step.rows.prod()) % spare
        images = mended.repair.restored[top % 2 :: 2], step.batch.clean[top % 2 :: 2]
        with autocast(step.batch.x.device):
            ours, true = (self.features(x[..., top:, left:][..., :CROP, :CROP]) for x in images)
        similar = [
            F.cosine_similarity(a.float(), b.float()) for a, b in zip(ours, true, strict=True)
        ]
        return WEIGHT * torch.stack([1 - one.mean() for one in similar]).mean()

    def features(self, x: Tensor) -> list[Tensor]:
        x = (2.2 * x + 0.22).contiguous(memory_format=torch.channels_last)  # ImageNet's scale
        h, found = F.max_pool2d(self._conv(x, "conv1", "bn1", 2).relu(), 3, 2, 1), []
        for name in BLOCKS:
            halves = f"{name}.downsample.0.weight" in self._weights
            inner = self._conv(h, f"{name}.conv1", f"{name}.bn1", 1 + halves).relu()
            if halves:
                h = self._conv(h, f"{name}.downsample.0", f"{name}.downsample.1", 2)
            h = (h + self._conv(inner, f"{name}.conv2", f"{name}.bn2", 1)).relu()
            found.append(h)
        return found[-2:]

    def _conv(self, x: Tensor, conv: str, norm: str, stride: int) -> Tensor:
        if conv not in self._folded:
            parts = ("running_mean", "running_var", "weight", "bias")
            mean, variance, gain, bias = (self._weights[f"{norm}.{part}"] for part in parts)
            weight, bias = torch.nn.utils.fuse_conv_bn_weights(
                self._weights[f"{conv}.weight"], None, mean, variance, 1e-5, gain, bias
            )
            weight = weight.detach().to(x.device, memory_format=torch.channels_last)
            self._folded[conv] = weight, bias.detach().to(x.device)
        weight, bias = self._folded[conv]
        return F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out")
    parser.add_argument("--minutes", type=float, default=50)
    args = parser.parse_args()
    COMMAND.set(shlex.join(["python", *sys.argv]))
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    settings = {"widths": (32, 48, 64, 96), "augment": True, "foreground_share": 0, "rate": 0.012}
    plan = fit.resolve(args.data, args.out, minutes=args.minutes, feature_weight=0, **settings)
    fit.run(dataclasses.replace(plan, extra_losses=[FeatureLoss()]))


if __name__ == "__main__":
    main()
