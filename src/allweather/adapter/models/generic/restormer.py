"""Restormer (Zamir et al. 2022): a U-Net of transformer blocks that attend between channels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.generic.layers import ChannelNorm, conv, expand, gain

HEADS = (1, 2, 4, 8)
EXPANSION = 2.66


def channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> Tensor:
    """softmax(t·q̂k̂ᵀ)·v in each head. q̂ and k̂ have unit length over the pixels.

    The maps are (B, C, H, W), and `temperature` is (heads, 1, 1).
    """
    _, channels, height, width = map(int, v.shape)
    heads = len(temperature)
    q, k, v = (x.reshape(-1, heads, channels // heads, height * width) for x in (q, k, v))
    scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(2, 3)
    return ((temperature * scores).softmax(-1) @ v).reshape(-1, channels, height, width)


class Attention(nn.Module):
    """Takes its queries from one map, and its keys and values from another, or from the same."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.q = expand(width, width)
        self.kv = expand(width, 2 * width)
        self.temperature = gain(heads, 1.0)
        self.out = conv(width, width)

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        k, v = self.kv(other).chunk(2, 1)
        attended = channel_attention(self.q(x), k, v, self.temperature)
        return self.out(attended.contiguous(memory_format=torch.channels_last))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        hidden = int(EXPANSION * width)
        self.norm = ChannelNorm(width)
        self.attention = Attention(width, heads)
        self.feed = nn.Sequential(ChannelNorm(width), expand(width, 2 * hidden))
        self.out = conv(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        x = x + self.attention(h, h)
        first, second = self.feed(x).chunk(2, 1)
        first = first.contiguous(memory_format=torch.channels_last)  # or GELU is far slower
        return x + self.out(F.gelu(first) * second)


def stage(width: int, heads: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(*(Block(width, heads) for _ in range(blocks)))


class Bridge(nn.Module):
    """What stands before an upsampling. Restormer's own does nothing.

    Attributes:
        outputs: The channels that it gives.
    """

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, x: Tensor, image: Tensor) -> Tensor:
        return x


class Restormer(nn.Module):
    """From an image in [0, 1] to its correction. `stride` must divide its sides.

    `bridges` take maps of 8, 4 and 2 times `width`, from the lowest level up.
    """

    stride = 8

    def __init__(self, width: int, blocks: Sequence[int], bridges: Sequence[Bridge] = ()) -> None:
        super().__init__()
        bridges = bridges or [Bridge(n * width) for n in (8, 4, 2)]
        widths = [width * 2**level for level in range(4)]
        self.first = conv(3, width, 3)
        self.encoder = nn.ModuleList(map(stage, widths, HEADS, blocks))
        self.down = nn.ModuleList(
            nn.Sequential(conv(c, c // 2, 3), nn.PixelUnshuffle(2)) for c in widths[:-1]
        )
        self.bridges = nn.ModuleList(bridges)
        self.up = nn.ModuleList()
        self.decoder = nn.ModuleList()
        for level, bridge in zip((2, 1, 0), bridges, strict=True):
            below, c = bridge.outputs, widths[level]
            self.up.append(nn.Sequential(conv(below, 2 * below, 3), nn.PixelShuffle(2)))
            if level:
                reduce = conv(below // 2 + c, c)
                self.decoder.append(nn.Sequential(reduce, stage(c, HEADS[level], blocks[level])))
            else:  # the top level keeps its skip's channels, and refines
                self.decoder.append(stage(2 * c, HEADS[0], blocks[0] + blocks[4]))
        self.last = conv(2 * width, 3, 3)

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.encoder[0](self.first(image))]
        for level, down in enumerate(self.down, 1):
            skips.append(self.encoder[level](down(skips[-1])))
        h = skips.pop()
        for bridge, up, decode in zip(self.bridges, self.up, self.decoder, strict=True):
            h = decode(torch.cat([up(bridge(h, image)), skips.pop()], 1))
        return self.last(h)
