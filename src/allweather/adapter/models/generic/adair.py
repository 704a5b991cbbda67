"""AdaIR (Cui et al. 2025): Restormer, whose features attend to the image's low and high bands."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.generic.layers import conv, gain
from allweather.adapter.models.generic.restormer import HEADS, Attention, Bridge, Restormer

# Only a map of twice this side has a low band. At 84 px that band is empty, as published.
PIXELS_PER_CYCLE = 128


def low_pass(side: int, share: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary (B, 1, side, side) matrices that keep the frequencies in [−n, n).

    n = ⌊⌊side / 128⌋·share⌋, for each of the (B,) shares.
    """
    most = side // PIXELS_PER_CYCLE
    cycles = torch.arange(-most, most, device=share.device)
    n = (most * share).floor()[:, None]
    is_kept = ((cycles >= -n) & (cycles < n)).float()
    places = torch.arange(side, device=share.device)
    angles = 2 * math.pi / side * cycles[:, None] * (places[:, None] - places).flatten()
    real, imaginary = (is_kept @ part / side for part in (angles.cos(), angles.sin()))
    return real.view(-1, 1, side, side), imaginary.view(-1, 1, side, side)


def split_bands(x: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the magnitudes of what lies inside a box of the spectrum, and of the rest.

    `shares` is (B, 2), in [0, 1). Matrices stand in for the FFT, which cannot be exported.
    """
    height, width = map(int, x.shape[2:])
    if min(height, width) < 2 * PIXELS_PER_CYCLE:
        return torch.zeros_like(x), x.abs()
    a, b = low_pass(height, shares[:, 0])
    c, d = (part.transpose(2, 3) for part in low_pass(width, shares[:, 1]))
    real, imaginary = a @ x @ c - b @ x @ d, a @ x @ d + b @ x @ c
    low, high = ((part**2 + imaginary**2 + 1e-12).sqrt() for part in (real, x - real))
    return low * (real != 0), high  # an empty band must stay zero, or attention would scale it up


class Bands(Bridge):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.embed = conv(3, width, 3)
        self.box = nn.Sequential(conv(width, width // 8), nn.GELU(), conv(width // 8, 2))
        self.attend_low, self.attend_high, self.gather = (Attention(width, HEADS[2]) for _ in "lhg")
        self.by_position = conv(2, 1, 7)
        squeezed = max(width // 16, 1)
        self.by_channel = nn.Sequential(conv(width, squeezed), nn.ReLU(), conv(squeezed, width))
        self.join = conv(width, width, bias=True)
        self.new_gain = gain(width, 0.0)
        self.old_gain = gain(width, 1.0)

    def forward(self, x: Tensor, image: Tensor) -> Tensor:
        seen = self.embed(F.interpolate(image, x.shape[2:], mode="bilinear"))
        shares = self.box(seen.mean((2, 3), keepdim=True)).sigmoid().flatten(1)
        low, high = split_bands(seen, shares)
        low, high = self.attend_low(low, x), self.attend_high(high, x)
        summary = torch.cat([high.amax(1, keepdim=True), high.mean(1, keepdim=True)], 1)
        where = self.by_position(summary).sigmoid()
        pooled = low.mean((2, 3), keepdim=True), low.amax((2, 3), keepdim=True)
        which = (self.by_channel(pooled[0]) + self.by_channel(pooled[1])).sigmoid()
        bands = self.join(where * low + which * high)
        return self.new_gain * self.gather(x, bands) + self.old_gain * x


def build_adair(width: int, blocks: Sequence[int]) -> Restormer:
    return Restormer(width, blocks, [Bands(n * width) for n in (8, 4, 2)])
