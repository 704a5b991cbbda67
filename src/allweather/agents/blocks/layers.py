"""Small networks and operations on them."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from allweather.media.frames import Size

Net = TypeVar("Net", bound=nn.Module)


class Output(nn.Linear):
    """A last layer, which keeps float32: bfloat16 rounds a value of 150 to a whole number."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def relu_layer(inputs: int, width: int) -> list[nn.Module]:
    return [nn.Linear(inputs, width), nn.ReLU()]


def elu_layer(inputs: int, width: int) -> list[nn.Module]:
    return [nn.Linear(inputs, width), nn.ELU()]


class Mlp(nn.Module):
    """`layers` hidden layers of `width` units, then an output layer. Its inputs are joined.

    `hidden` and `output` each make a layer from the sizes of its input and its output.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        layers: int,
        outputs: int,
        hidden: Callable[[int, int], list[nn.Module]] = elu_layer,
        output: Callable[[int, int], nn.Module] = Output,
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for size in [inputs] + [width] * (layers - 1):
            self.layers.extend(hidden(size, width))
        self.layers.append(output(width, outputs))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(torch.cat(inputs, dim=-1))


class ConvStack(nn.Module):
    """Unpadded convolutions with ReLU between them, from (B, `inputs`, H, W) to (B, `features`).

    `shapes` has the kernel and the stride of each. The last one's maps have the size `cells`.
    """

    def __init__(
        self,
        size: Size,
        inputs: int,
        channels: int,
        shapes: Iterable[tuple[int, int]],
        last_relu: bool,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        height, width = size
        for kernel, stride in shapes:
            layers += [nn.Conv2d(inputs, channels, kernel, stride), nn.ReLU(inplace=True)]
            inputs = channels
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
        self.layers = nn.Sequential(*layers if last_relu else layers[:-1])
        self.cells = height, width
        self.features = channels * height * width

    def prepare(self, x: Tensor) -> Tensor:
        """Makes the input of `layers`."""
        return x

    def forward(self, x: Tensor) -> Tensor:
        return flatten_maps(self.layers(self.prepare(x)))


def flatten_maps(maps: Tensor) -> Tensor:
    """From (B, C, H, W) to (B, H·W·C), which in the channels-last format copies nothing."""
    return maps.movedim(1, -1).flatten(1)


class Upsampler(nn.Module):
    """SGQN's decoder, from (B, `inputs`) to logits, (B, `outputs`, H, W).

    `widths` are its channels at a quarter of the size, and after each of its two doublings.
    """

    def __init__(self, inputs: int, widths: Sequence[int], outputs: int, size: Size) -> None:
        super().__init__()
        first, second, third = widths
        self.size = size
        self.start = math.ceil(size[0] / 4), math.ceil(size[1] / 4), first
        self.project = nn.Linear(inputs, math.prod(self.start))
        self.layers = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(first, second, 3, padding=1),
            nn.ReLU(),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(second, third, 3, padding=1),
            nn.ReLU(),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(third, outputs, 3, padding=1),
        )

    def forward(self, code: Tensor) -> Tensor:
        maps = self.project(code).unflatten(1, self.start).movedim(-1, 1)
        return self.layers(maps)[..., : self.size[0], : self.size[1]].float()


def trunk(inputs: int, width: int) -> nn.Sequential:
    """Squeezes an encoder's features into [−1, 1]."""
    return nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width), nn.Tanh())


class TwinQ(nn.Module):
    """Two Q networks on one trunk. Returns both values, (2, B)."""

    def __init__(self, features: int, trunk_width: int, action_size: int, width: int) -> None:
        super().__init__()
        self.trunk = trunk(features, trunk_width)
        inputs = trunk_width + action_size
        self.heads = nn.ModuleList(Mlp(inputs, width, 2, 1, relu_layer) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        x = torch.cat([self.trunk(features), action], dim=-1)
        return torch.stack([head(x)[:, 0] for head in self.heads])


def orthogonal(module: nn.Module) -> None:
    """For `apply`: orthogonal weights, with a gain of √2 in convolutions, and zero biases."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(module.weight, math.sqrt(2) if isinstance(module, nn.Conv2d) else 1)
        assert module.bias is not None
        nn.init.zeros_(module.bias)


def frozen_copy(net: Net) -> Net:
    """Returns a target network."""
    return copy.deepcopy(net).requires_grad_(False)


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Moves a target network the share `tau` of the way to its source."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), tau)
