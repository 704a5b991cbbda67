"""A shallow encoder that tells where things are, for the `small` presets of the world models."""

import math

import torch
from torch import Tensor, nn

from allweather.agents.blocks.layers import orthogonal
from allweather.core.frames import Size

CHANNELS, KERNEL, STRIDE = 32, 4, 2
_USUAL_CELLS = 15 * 15


class MomentEncoder(nn.Module):
    """From (..., H, W, 3) uint8 to (..., `features`): a convolution, and each channel's moments.

    A first moment is linear in an object's position. A flattened feature map is not, and a small
    world model then takes far longer to learn how actions move things.

    Args:
        size: (H, W) of the frames.
        order: The highest degree of the Legendre polynomials in x and y that weigh the cells.
    """

    basis: Tensor

    def __init__(self, size: Size, order: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, CHANNELS, KERNEL, STRIDE).apply(orthogonal)
        y, x = (torch.linspace(-1, 1, (side - KERNEL) // STRIDE + 1) for side in size)
        legendre = torch.special.legendre_polynomial_p
        degrees = [(i, total - i) for total in range(1, order + 1) for i in range(total + 1)]
        basis = torch.stack([legendre(y, i).outer(legendre(x, j)).flatten() for i, j in degrees], 1)
        scale = _USUAL_CELLS / math.prod((len(y), len(x)))
        self.register_buffer("basis", scale * (basis - basis.mean(0)), persistent=False)
        self.features = CHANNELS * len(degrees)

    def forward(self, frames: Tensor) -> Tensor:
        x = frames.flatten(0, -4).movedim(-1, 1) / 255
        maps = self.conv(x - x.mean((2, 3), keepdim=True)).relu()
        return (maps.flatten(2) @ self.basis).flatten(1).unflatten(0, frames.shape[:-3])
