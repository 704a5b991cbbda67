"""PromptIR (Potlapalli et al. 2023): Restormer, told the corruption by a mix of learnt maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.generic.layers import conv
from allweather.adapter.models.generic.restormer import HEADS, Block, Bridge, Restormer

PROMPTS = 5
PUBLISHED_WIDTH = 48
# From the lowest level up: the channels and the side of a prompt, at the published width.
PROMPT_SHAPES = ((320, 16), (128, 32), (64, 64))


class Prompt(Bridge):
    def __init__(self, inputs: int, outputs: int, channels: int, side: int) -> None:
        super().__init__(outputs)
        self.maps = nn.Parameter(torch.rand(PROMPTS, channels, side, side))
        self.choose = nn.Linear(inputs, PROMPTS)
        self.conv = conv(channels, channels, 3)
        joined = inputs + channels
        self.join = nn.Sequential(Block(joined, HEADS[2]), conv(joined, outputs))

    def forward(self, x: Tensor, image: Tensor) -> Tensor:
        weights = self.choose(x.mean((2, 3))).softmax(1)
        prompt = torch.einsum("bn,nchw->bchw", weights, self.maps)
        prompt = self.conv(F.interpolate(prompt, x.shape[2:], mode="bilinear"))
        return self.join(torch.cat([x, prompt], 1))


def build_promptir(width: int, blocks: Sequence[int]) -> Restormer:
    """Prompts have channels in proportion to `width`. The lowest also halves the network's."""
    bridges = [
        Prompt(
            inputs * width, outputs * width, 4 * (channels * width // PUBLISHED_WIDTH // 4), side
        )
        for inputs, outputs, (channels, side) in zip(
            (8, 4, 2), (4, 4, 2), PROMPT_SHAPES, strict=True
        )
    ]
    return Restormer(width, blocks, bridges)
