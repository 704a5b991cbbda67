"""SVEA (Hansen et al. 2021): soft actor-critic whose critic also learns on strong augmentations."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from allweather.agents import sac
from allweather.agents.blocks import overlay_pictures, random_conv, random_overlay
from allweather.agents.pixel import pixel_agent
from allweather.agents.setup import Setup
from allweather.core.bounds import Count


@dataclass(frozen=True)
class Settings(sac.Settings):
    """SVEA.

    Attributes:
        augmentation: The strong one: a random convolution, or an overlaid picture.
        overlays: How many pictures there are to overlay. They are generated training backgrounds.
    """

    augmentation: Literal["conv", "overlay"] = "conv"
    overlays: Count = 512


class Svea(sac.Sac):
    pictures: Tensor

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        if settings.augmentation == "overlay":
            pictures = overlay_pictures(settings.overlays, self.net.size)
            self.register_buffer("pictures", pictures, persistent=False)

    def critic_loss(self, obs: Tensor, action: Tensor, target_q: Tensor) -> Tensor:
        """½·L(obs) + ½·L(augmented obs), with one target and in one batch."""
        if self.settings.augmentation == "overlay":
            augmented = random_overlay(obs, self.pictures)
        else:
            augmented = random_conv(obs)
        both = torch.cat([obs, augmented]).contiguous(memory_format=torch.channels_last)
        return super().critic_loss(both, action.repeat(2, 1), target_q.repeat(2))


PRESETS = {
    "default": Settings(),
    # A random convolution hides the colours that tell objects apart.
    "small": Settings(**sac.small(), augmentation="overlay"),
    "debug": Settings(**sac.DEBUG, overlays=4),
}
SVEA = pixel_agent(Svea, PRESETS)
