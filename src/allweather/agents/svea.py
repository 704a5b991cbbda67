"""SVEA (Hansen et al. 2021): soft actor-critic whose critic also learns on strong augmentations."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from allweather.agents import sac
from allweather.agents.blocks import random_conv, random_overlay
from allweather.agents.pixel import pixel_agent
from allweather.agents.schedule import STACK_DEBUG, STACK_SMALL
from allweather.agents.setup import Setup
from allweather.core.bounds import Count
from allweather.corruptions.generator import GeneratedClips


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
            clips = GeneratedClips("train")
            stills = np.stack([clips.open(n, self.net.size)(0) for n in range(settings.overlays)])
            self.register_buffer("pictures", torch.from_numpy(stills), persistent=False)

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
    "small": Settings(
        **STACK_SMALL,
        env_steps=14_000,
        batch_size=32,
        warmup_steps=2000,
        first_updates=0,
        updates_per_step=0.5,
        stack=2,
        shift=2,
        augmentation="overlay",  # a random convolution hides the colours that tell objects apart
        trunk_width=50,
        width=128,
        alpha_rate=1e-3,
        tau=0.04,
        encoder_tau=0.1,
    ),
    "debug": Settings(**STACK_DEBUG, overlays=4, trunk_width=8),
}
SVEA = pixel_agent(Svea, PRESETS)
