"""DreamerV3's layers. Images are (..., H, W, C) throughout."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.blocks.layers import Mlp
from allweather.media.frames import Size

BLOCKS = 8


def initialise(weight: Tensor, bias: Tensor | None, fan_in: int, scale: float = 1.0) -> None:
    """A normal that is cut at two deviations, and widened to make up for that."""
    nn.init.trunc_normal_(weight).detach().mul_(scale * 1.1368 / math.sqrt(fan_in))
    assert bias is not None
    nn.init.zeros_(bias)


def linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    module = nn.Linear(inputs, outputs)
    initialise(module.weight, module.bias, inputs, scale)
    return module


class NormAct(nn.Module):
    """RMSNorm over the last axis, in float32, then SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.rms_norm(x.float(), self.gain.shape, self.gain, 1e-4).to(x.dtype))


def layer(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(linear(inputs, width), NormAct(width))


class Head(Mlp):
    """An MLP of those layers, whose output weights start times `scale`. It gives float32."""

    def __init__(self, inputs: int, width: int, layers: int, outputs: int, scale: float) -> None:
        output = functools.partial(linear, scale=scale)
        super().__init__(inputs, width, layers, outputs, lambda *sizes: [layer(*sizes)], output)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self.layers(x).float()


class BlockLinear(nn.Module):
    """A block-diagonal layer, from (B, 8, inputs / 8) to (B, 8, outputs / 8)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(BLOCKS, inputs // BLOCKS, outputs // BLOCKS))
        self.bias = nn.Parameter(torch.empty(BLOCKS, 1, outputs // BLOCKS))
        initialise(self.weight, self.bias, inputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.transpose(0, 1), self.weight).transpose(0, 1)


class Rescale(nn.Module):
    """A convolution that halves the sides of (B, H, W, C), or doubles them if `up`."""

    def __init__(self, inputs: int, outputs: int, up: bool, strided: bool) -> None:
        super().__init__()
        conv: nn.Conv2d | nn.ConvTranspose2d
        if strided:
            conv = (nn.ConvTranspose2d if up else nn.Conv2d)(inputs, outputs, 4, 2, padding=1)
            self.layers = nn.Sequential(conv)
        else:
            conv = nn.Conv2d(inputs, outputs, 5, padding=2)
            layers = (nn.Upsample(scale_factor=2), conv) if up else (conv, nn.MaxPool2d(2))
            self.layers = nn.Sequential(*layers)
        initialise(conv.weight, conv.bias, inputs * math.prod(conv.kernel_size))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.movedim(-1, 1)).movedim(1, -1)


def _cells(settings: Any, size: Size) -> Size:
    stride = 2 ** len(settings.channels)
    return -(-size[0] // stride), -(-size[1] // stride)


class Encoder(nn.Module):
    """From (B, H, W, 3) uint8 to (B, `features`). A frame is padded to a size that halves well."""

    def __init__(self, settings: Any, size: Size) -> None:
        super().__init__()
        stride = 2 ** len(settings.channels)
        self.padding = 0, 0, 0, -size[1] % stride, 0, -size[0] % stride
        self.features = math.prod(_cells(settings, size)) * settings.channels[-1]
        self.stages = nn.Sequential()
        for inputs, outputs in itertools.pairwise((3, *settings.channels)):
            self.stages.append(Rescale(inputs, outputs, False, settings.strided))
            self.stages.append(NormAct(outputs))

    def forward(self, frames: Tensor) -> Tensor:
        return self.stages(F.pad(frames / 255 - 0.5, self.padding)).flatten(1)


class Decoder(nn.Module):
    """From (B, D) h and (B, latents·classes) z to (B, H, W, 3) in [0, 1]."""

    def __init__(self, settings: Any, size: Size) -> None:
        super().__init__()
        self.size = size
        self.cells = _cells(settings, size)
        channels = settings.channels[::-1]
        features = math.prod(self.cells) * channels[0]
        wide = 2 * settings.width
        self.from_h = BlockLinear(settings.deter, features)
        stoch = settings.latents * settings.classes
        self.from_z = nn.Sequential(layer(stoch, wide), linear(wide, features))
        self.stages = nn.Sequential()
        for inputs, outputs in itertools.pairwise((*channels, 3)):
            self.stages.append(NormAct(inputs))
            self.stages.append(Rescale(inputs, outputs, True, settings.strided))
        *_, last_bias = self.stages.parameters()
        nn.init.constant_(last_bias, math.log(settings.first_grey / (1 - settings.first_grey)))

    def forward(self, h: Tensor, z: Tensor) -> Tensor:
        # Each block of h owns a group of channels.
        blocks = self.from_h(h.unflatten(1, (BLOCKS, -1))).unflatten(2, (*self.cells, -1))
        x = blocks.movedim(1, 3).flatten(3) + self.from_z(z).unflatten(1, (*self.cells, -1))
        return self.stages(x)[:, : self.size[0], : self.size[1]].float().sigmoid()
