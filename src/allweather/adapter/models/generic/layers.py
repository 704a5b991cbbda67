"""Layers that the generic restorers share. Maps are (B, C, H, W)."""

import torch
from torch import Tensor, nn


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def conv(inputs: int, outputs: int, kernel: int = 1, bias: bool = False) -> nn.Conv2d:
    """A convolution that keeps the size."""
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias)


def expand(inputs: int, outputs: int, bias: bool = False) -> nn.Sequential:
    """A 1×1 convolution, then a 3×3 one of each channel alone."""
    depthwise = nn.Conv2d(outputs, outputs, 3, padding=1, groups=outputs, bias=bias)
    return nn.Sequential(conv(inputs, outputs, bias=bias), depthwise)


def gain(channels: int, start: float) -> nn.Parameter:
    """A learnt factor for each channel."""
    return nn.Parameter(torch.full((channels, 1, 1), start))
