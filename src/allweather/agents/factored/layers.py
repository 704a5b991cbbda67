"""The encoder and the decoder. Images are (..., H, W, C), from −0.5 to 0.5."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from allweather.agents.blocks.layers import Output

# For each side of a frame: channels in units of the depth, kernel and stride. None is padded.
_DOWN = {
    32: [(1, 4, 2), (2, 4, 2), (4, 4, 2)],
    64: [(1, 4, 2), (2, 4, 2), (4, 4, 2), (8, 4, 2)],
    96: [(1, 4, 2), (2, 4, 2), (4, 4, 2), (8, 4, 2), (8, 3, 1)],
}
# A last stage, of kernel 6 and stride 2, follows each.
_UP = {
    32: [(2, 5, 2), (1, 6, 2)],
    64: [(4, 5, 2), (2, 5, 2), (1, 6, 2)],
    96: [(4, 3, 1), (4, 5, 2), (2, 5, 2), (1, 6, 2)],
}


def centred(frames: Tensor) -> Tensor:
    return frames / 255 - 0.5


def glorot(module: nn.Module) -> None:
    """For `apply`: Glorot's uniform weights, and zero biases."""
    if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
        nn.init.xavier_uniform_(module.weight)
        assert module.bias is not None
        nn.init.zeros_(module.bias)


class Encoder(nn.Module):
    """From (..., side, side, 3) uint8 to (..., embedding), through the `features` of a body."""

    def __init__(self, body: Any, embedding: int) -> None:
        super().__init__()
        self.body = body
        self.project = nn.Linear(self.body.features, embedding)

    def forward(self, frames: Tensor) -> Tensor:
        return self.project(self.body(frames))


class Convolutions(nn.Module):
    """The published body of an encoder."""

    def __init__(self, side: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        inputs = 3
        for units, kernel, stride in _DOWN[side]:
            self.layers.extend([nn.Conv2d(inputs, units * depth, kernel, stride), nn.ReLU()])
            inputs = units * depth
        self.features = 2 * 2 * inputs

    def forward(self, frames: Tensor) -> Tensor:
        x = centred(frames.flatten(0, -4)).movedim(-1, 1)
        return self.layers(x).flatten(1).unflatten(0, frames.shape[:-3])


class Decoder(nn.Module):
    """From (..., inputs) to (..., side, side, channels).

    Each stage is a transposed convolution, after `refinements` 3×3 ones that keep the size. Before
    them all is a linear layer, with a ReLU if `seed_relu`.
    """

    def __init__(
        self,
        side: int,
        depth: int,
        inputs: int,
        channels: int = 3,
        refinements: int = 0,
        seed_relu: bool = True,
    ) -> None:
        super().__init__()
        stages = [(units * depth, *shape) for units, *shape in _UP[side]] + [(channels, 6, 2)]
        (width, kernel, _) = stages[0]
        seed = 8 * stages[0][0]
        # On a single cell a convolution is a linear layer, and is far quicker as one.
        self.seed = nn.Sequential(
            nn.Linear(inputs, seed), nn.ReLU() if seed_relu else nn.Identity()
        )
        self.first_shape = kernel, kernel, width
        self.first = nn.Linear(seed, math.prod(self.first_shape))
        self.layers = nn.Sequential()
        for number, (outputs, kernel, stride) in enumerate(stages[1:]):
            # The first stage's refinements come after it, where there is a picture to refine.
            for _ in range(refinements * (1 if number else 2)):
                self.layers.extend([nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)])
            self.layers.extend([nn.ReLU(), nn.ConvTranspose2d(width, outputs, kernel, stride)])
            width = outputs

    def forward(self, features: Tensor) -> Tensor:
        x = self.first(self.seed(features.flatten(0, -2))).unflatten(1, self.first_shape)
        x = self.layers(x.movedim(-1, 1)).movedim(1, -1)
        return x.float().unflatten(0, features.shape[:-1])


class MaskMixer(nn.Module):
    """Mixes two pictures by a mask. Each comes with three more channels, which make the mask."""

    def __init__(self) -> None:
        super().__init__()
        self.logit = Output(6, 1)

    def forward(self, front: Tensor, back: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the two shares, whose sum is the mixture."""
        mask = self.logit(torch.cat([front[..., 3:], back[..., 3:]], dim=-1)).sigmoid()
        return mask * front[..., :3], (1 - mask) * back[..., :3]
