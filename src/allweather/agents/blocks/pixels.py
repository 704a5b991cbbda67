"""Stacks of frames: their augmentations, and the convolutions that read them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.blocks.layers import orthogonal
from allweather.agents.schedule import Schedule, Sizes
from allweather.core.bounds import Count, Natural
from allweather.core.errors import InputError
from allweather.media.frames import Size


@dataclass(frozen=True)
class StackSettings(Schedule):
    """An encoder of stacked frames.

    Attributes:
        stack: Frames that the agent looks at.
        shift: The largest random shift of a stack, in pixels.
        channels: Channels of each convolution.
        kernels: The side of each convolution's kernel.
        strides: The stride of each.
        centre: Subtracts each frame's mean colour, and starts the convolutions orthogonal. It is
            not published, and lets an encoder find small objects on a plain ground far sooner.
    """

    stack: Count = 3
    shift: Natural = 4
    channels: Count = 32
    kernels: Sizes = (3, 3, 3, 3)
    strides: Sizes = (2, 1, 1, 1)
    centre: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.kernels) != len(self.strides):
            raise InputError(
                f"Give as many strides as kernels; got {self.strides} for {self.kernels}."
            )

    @property
    def least_side(self) -> int:
        side = 2  # with one cell left, oneDNN's gradients are wrong
        for kernel, stride in zip(self.kernels[::-1], self.strides[::-1], strict=True):
            side = (side - 1) * stride + kernel
        return side


class ConvStack(nn.Module):
    """Unpadded convolutions with ReLU between them, from (B, 3·T, H, W) to (B, `features`)."""

    def __init__(self, settings: StackSettings, size: Size, last_relu: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        inputs, (height, width) = 3 * settings.stack, size
        for kernel, stride in zip(settings.kernels, settings.strides, strict=True):
            layers += [nn.Conv2d(inputs, settings.channels, kernel, stride), nn.ReLU(inplace=True)]
            inputs = settings.channels
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
        self.layers = nn.Sequential(*layers if last_relu else layers[:-1])
        self.features = settings.channels * height * width
        self.centre = settings.centre
        if self.centre:
            self.apply(orthogonal)

    def forward(self, x: Tensor) -> Tensor:
        if self.centre:
            x = x - x.mean((2, 3), keepdim=True)
        return self.layers(x).movedim(1, -1).flatten(1)


def to_channels(frames: Tensor, shift: int = 0) -> Tensor:
    """Turns (B, T, H, W, 3) uint8 into (B, 3·T, H, W) in [0, 1], in the channels-last format.

    Each stack moves as a whole by up to `shift` pixels on each axis, and repeats its border.
    """
    x = torch.cat(frames.unbind(1), dim=-1)
    if shift:
        count, height, width, channels = x.shape
        dy, dx = torch.randint(-shift, shift + 1, (2, count, 1), device=x.device)
        rows = (torch.arange(height, device=x.device) + dy).clamp(0, height - 1)
        rows = rows + height * torch.arange(count, device=x.device)[:, None]
        columns = (torch.arange(width, device=x.device) + dx).clamp(0, width - 1)
        pixels = width * rows[:, :, None] + columns[:, None]
        x = x.view(-1, channels).index_select(0, pixels.flatten()).view(x.shape)
    return x.movedim(-1, 1) / 255


def random_conv(x: Tensor) -> Tensor:
    """Passes each stack's frames through one 3×3 filter of N(0, 1) weights, then a sigmoid."""
    count, channels, height, width = x.shape
    filters = torch.randn(3 * count, 3, 3, 3, device=x.device)
    by_frame = x.reshape(count, channels // 3, 3, height, width).transpose(0, 1).flatten(1, 2)
    y = F.conv2d(F.pad(by_frame, (1, 1, 1, 1), mode="replicate"), filters, groups=count)
    return y.unflatten(1, (count, 3)).transpose(0, 1).flatten(1, 2).sigmoid().to(x.dtype)


def overlay(x: Tensor, pictures: Tensor) -> Tensor:
    """Mixes each stack half and half with one of (N, H, W, 3) uint8 pictures."""
    chosen = pictures[torch.randint(len(pictures), (len(x),), device=x.device)]
    return (x + chosen.repeat(1, 1, 1, x.shape[1] // 3).movedim(-1, 1) / 255) / 2
