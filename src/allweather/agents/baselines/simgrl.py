"""SimGRL (Song et al. 2024): each frame is encoded alone first, and the overlay moves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from allweather.agents import sac
from allweather.agents.blocks import overlay_pictures
from allweather.agents.blocks.aids import CentredConvStack
from allweather.agents.blocks.augmentations import cut_windows
from allweather.agents.blocks.layers import ConvStack
from allweather.agents.pixel import pixel_agent
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural
from allweather.core.errors import InputError
from allweather.media.frames import Size


@dataclass(frozen=True)
class Settings(sac.Settings):
    """SimGRL.

    Attributes:
        frame_convs: The first convolutions, which take each frame alone.
        frame_channels: Their channels.
        overlays: How many pictures there are to overlay. They are generated training backgrounds.
        speed: The most pixels that a picture moves from frame to frame, along each axis.
    """

    frame_convs: Count = 3
    frame_channels: Count = 16
    overlays: Count = 512
    speed: Natural = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frame_convs >= len(self.kernels):
            raise InputError(
                f"frame_convs must be fewer than the {len(self.kernels)} kernels; got "
                f"{self.frame_convs}."
            )

    def make_encoder(self, size: Size, last_relu: bool = False) -> ConvStack:
        return FramewiseStack(self, size, last_relu)


class FramewiseStack(ConvStack):
    """Its `layers` take the maps that `each` makes of every frame, side by side."""

    def __init__(self, settings: Settings, size: Size, last_relu: bool) -> None:
        shapes = list(zip(settings.kernels, settings.strides, strict=True))
        first = CentredConvStack if settings.centre else ConvStack
        each = first(size, 3, settings.frame_channels, shapes[: settings.frame_convs], True)
        inputs = settings.stack * settings.frame_channels
        rest = shapes[settings.frame_convs :]
        super().__init__(each.cells, inputs, settings.channels, rest, last_relu)
        self.each = each

    def prepare(self, x: Tensor) -> Tensor:
        frames = torch.cat(x.split(3, 1)).contiguous(memory_format=torch.channels_last)
        return torch.cat(self.each.layers(self.each.prepare(frames)).split(len(x)), 1)


def moving_overlay(x: Tensor, pictures: Tensor, velocity: Tensor) -> Tensor:
    """Mixes frame i of each stack half and half with its picture's window at centre + i·velocity.

    `x` is (B, 3·T, H, W), `pictures` are larger (B, H', W', 3) uint8, and `velocity` is (2, B, 1).
    """
    size = x.shape[2:]
    top, left = ((pictures.shape[1 + axis] - size[axis]) // 2 for axis in range(2))
    corners = (
        torch.stack([top + i * velocity[0], left + i * velocity[1]]) for i in range(x.shape[1] // 3)
    )
    return (x + torch.cat([cut_windows(pictures, corner, size) for corner in corners], 1)) / 2


class SimGrl(sac.Sac):
    pictures: Tensor

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        height, width = (side + 2 * settings.speed * settings.stack for side in self.net.size)
        pictures = overlay_pictures(settings.overlays, (height, width))
        self.register_buffer("pictures", pictures, persistent=False)

    def critic_loss(self, obs: Tensor, action: Tensor, target_q: Tensor) -> Tensor:
        """½·L(obs) + ½·L(overlaid obs), with one target and in one batch."""
        speed = self.settings.speed
        chosen = torch.randint(len(self.pictures), (len(obs),), device=obs.device)
        velocity = torch.randint(-speed, speed + 1, (2, len(obs), 1), device=obs.device)
        both = torch.cat([obs, moving_overlay(obs, self.pictures[chosen], velocity)])
        return super().critic_loss(both, action.repeat(2, 1), target_q.repeat(2))


PRESETS = {
    "default": Settings(),
    "small": Settings(**sac.small(), frame_convs=1, speed=2),
    "debug": Settings(**sac.DEBUG, frame_convs=1, frame_channels=2, overlays=4),
}
SIMGRL = pixel_agent(SimGrl, PRESETS)
