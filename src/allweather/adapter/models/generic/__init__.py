"""The generic restorers that the ACO-MoE paper compares with. None has a mask, a gate or memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.generic.adair import build_adair
from allweather.adapter.models.generic.nafnet import NafNet
from allweather.adapter.models.generic.promptir import build_promptir
from allweather.adapter.models.generic.restormer import Restormer

GenericModel = Literal["nafnet", "restormer", "promptir", "adair"]
GENERIC_MODELS: tuple[str, ...] = get_args(GenericModel)
_BODIES: dict[str, Callable[[int, Sequence[int]], NafNet | Restormer]] = {
    "nafnet": NafNet,
    "restormer": Restormer,
    "promptir": build_promptir,
    "adair": build_adair,
}


@dataclass(frozen=True)
class GenericShape:
    """The shape of a generic restorer.

    Attributes:
        width: Channels at the frame's own size. Each level below has twice as many.
        blocks: For NAFNet, the blocks of the encoder's four levels and of the middle. For the
            others, those of the four levels and of the refinement.
    """

    width: int
    blocks: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "blocks", tuple(self.blocks))  # JSON gives a list


class Generic(nn.Module):
    """Adds a network's output to its input. Images are (B, 3, H, W) in [−1, 1], of any size.

    The last layer starts at zero, which is ours: a short fit then starts from the frame itself.
    """

    def __init__(self, model: str, shape: GenericShape) -> None:
        super().__init__()
        self.shape = shape
        self.body = _BODIES[model](shape.width, shape.blocks)
        for parameter in self.body.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        height, width = map(int, x.shape[-2:])
        stride = self.body.stride
        padded = F.pad((x + 1) / 2, (0, -width % stride, 0, -height % stride), mode="replicate")
        return x + 2 * self.body(padded)[..., :height, :width].float()
