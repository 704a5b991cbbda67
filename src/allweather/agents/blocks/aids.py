"""The encoders of the `small` presets, which learn on a CPU. No paper has them.

An agent meets them only through its settings' `make_encoder`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.blocks.layers import ConvStack, orthogonal
from allweather.media.frames import Size

CHANNELS = 32
KERNEL = 4
STRIDE = 2
_USUAL_CELLS = 15 * 15


class CentredConvStack(ConvStack):
    """Subtracts each frame's mean colour, and starts orthogonal."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.apply(orthogonal)

    def prepare(self, x: Tensor) -> Tensor:
        return x - x.mean((2, 3), keepdim=True)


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
        scale = _USUAL_CELLS / len(basis)
        self.register_buffer("basis", scale * (basis - basis.mean(0)), persistent=False)
        self.features = CHANNELS * len(degrees)

    def forward(self, frames: Tensor) -> Tensor:
        x = frames.flatten(0, -4).movedim(-1, 1) / 255
        maps = self.conv(x - x.mean((2, 3), keepdim=True)).relu()
        return (maps.flatten(2) @ self.basis).flatten(1).unflatten(0, frames.shape[:-3])


class CentroidEncoder(MomentEncoder):
    """The same of each cell's mean colour, with each channel's moments divided by its mass.

    A small object then counts as much as a large distractor of another colour.
    """

    def __init__(self, size: Size, order: int) -> None:
        super().__init__(size, order)
        self.conv = nn.Conv2d(3, CHANNELS, 1)

    def forward(self, frames: Tensor) -> Tensor:
        x = F.avg_pool2d(frames.flatten(0, -4).movedim(-1, 1) / 255, KERNEL, STRIDE)
        maps = self.conv(x).relu().flatten(2)
        mass = _USUAL_CELLS * maps.mean(-1, keepdim=True) + 0.05
        return (4 * (maps @ self.basis) / mass).flatten(1).unflatten(0, frames.shape[:-3])
