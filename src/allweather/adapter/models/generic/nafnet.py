"""NAFNet (Chen et al. 2022): a U-Net whose only nonlinearities are products."""

from collections.abc import Sequence

from torch import Tensor, nn

from allweather.adapter.models.generic.layers import ChannelNorm, conv, expand, gain


def gate(x: Tensor) -> Tensor:
    """The product of the two halves of the channels."""
    first, second = x.chunk(2, 1)
    return first * second


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = nn.Sequential(ChannelNorm(width, 1e-6), expand(width, 2 * width, bias=True))
        self.attention = conv(width, width, bias=True)
        self.spatial_out = conv(width, width, bias=True)
        self.mix = nn.Sequential(ChannelNorm(width, 1e-6), conv(width, 2 * width, bias=True))
        self.mix_out = conv(width, width, bias=True)
        self.beta = gain(width, 0.0)
        self.gamma = gain(width, 0.0)

    def forward(self, x: Tensor) -> Tensor:
        h = gate(self.spatial(x))
        x = x + self.beta * self.spatial_out(h * self.attention(h.mean((2, 3), keepdim=True)))
        return x + self.gamma * self.mix_out(gate(self.mix(x)))


def stage(width: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(*(Block(width) for _ in range(blocks)))


class NafNet(nn.Module):
    """From an image in [0, 1] to its correction. `stride` must divide its sides."""

    stride = 16

    def __init__(self, width: int, blocks: Sequence[int]) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(4)]
        self.first = conv(3, width, 3, bias=True)
        self.encoder = nn.ModuleList(map(stage, widths, blocks))
        self.down = nn.ModuleList(nn.Conv2d(c, 2 * c, 2, 2) for c in widths)
        self.middle = stage(16 * width, blocks[4])
        self.up = nn.ModuleList(
            nn.Sequential(conv(2 * c, 4 * c), nn.PixelShuffle(2)) for c in widths[::-1]
        )
        self.decoder = nn.ModuleList(Block(c) for c in widths[::-1])
        self.last = conv(width, 3, 3, bias=True)

    def forward(self, image: Tensor) -> Tensor:
        h, skips = self.first(image), []
        for encode, down in zip(self.encoder, self.down, strict=True):
            skips.append(encode(h))
            h = down(skips[-1])
        h = self.middle(h)
        for up, decode in zip(self.up, self.decoder, strict=True):
            h = decode(up(h) + skips.pop())
        return self.last(h)
