"""DreamerV3's layers and their optimiser. Images are (..., H, W, C) throughout."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.blocks.layers import Mlp
from allweather.media.frames import Size

BLOCKS = 8
BETA1 = 0.9
BETA2 = 0.999


def initialise(module: Any, fan_in: int, scale: float = 1.0) -> Any:
    """Draws its weights from a normal that is cut at two deviations, and widened to make up."""
    nn.init.trunc_normal_(module.weight).detach().mul_(scale * 1.1368 / math.sqrt(fan_in))
    nn.init.zeros_(module.bias)
    return module


def linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    return initialise(nn.Linear(inputs, outputs), inputs, scale)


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
        initialise(self, inputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.transpose(0, 1), self.weight).transpose(0, 1)


class Rescale(nn.Module):
    """A convolution that halves the sides of (B, H, W, C), or doubles them if `up`."""

    def __init__(self, inputs: int, outputs: int, up: bool, strided: bool) -> None:
        super().__init__()
        if strided:
            conv = (nn.ConvTranspose2d if up else nn.Conv2d)(inputs, outputs, 4, 2, padding=1)
            self.layers = nn.Sequential(conv)
        else:
            conv = nn.Conv2d(inputs, outputs, 5, padding=2)
            layers = (nn.Upsample(scale_factor=2), conv) if up else (conv, nn.MaxPool2d(2))
            self.layers = nn.Sequential(*layers)
        initialise(conv, inputs * math.prod(conv.kernel_size))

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


class LaProp(torch.optim.Optimizer):
    """Adaptive gradient clipping, then LaProp, which normalises a gradient before its momentum.

    `lr` is reached linearly from 0 over `warmup` steps. Nothing in a step is read on the host.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, warmup: int) -> None:
        # `capturable` has a loaded step count go to its parameter's device.
        super().__init__(parameters, {"lr": lr, "warmup": warmup, "capturable": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights = group["params"]
        if not self.state:
            for weight in weights:
                self.state[weight] = {"m": torch.zeros_like(weight), "v": torch.zeros_like(weight)}
            self.state[weights[0]]["step"] = weights[0].new_zeros(())
        g = [weight.grad for weight in weights]
        m, v = ([self.state[weight][key] for weight in weights] for key in "mv")
        step = self.state[weights[0]]["step"].add_(1)

        max_norm = 0.3 * torch.stack(torch._foreach_norm(weights)).clamp(min=1e-3)
        excess = (torch.stack(torch._foreach_norm(g)) / max_norm).clamp(min=1)
        torch._foreach_div_(g, excess.unbind())
        torch._foreach_mul_(v, BETA2)
        torch._foreach_addcmul_(v, g, g, 1 - BETA2)
        rms = torch._foreach_div(v, 1 - BETA2**step)
        torch._foreach_sqrt_(rms)
        torch._foreach_add_(rms, 1e-20)
        torch._foreach_lerp_(m, torch._foreach_div(g, rms), 1 - BETA1)
        warmup = ((step - 1) / group["warmup"]).clamp(max=1) if group["warmup"] else 1
        step_size = group["lr"] * warmup / (1 - BETA1**step)
        torch._foreach_sub_(weights, torch._foreach_mul(m, step_size))
