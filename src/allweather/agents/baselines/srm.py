"""SRM (Huang et al. 2022): a random ring of each view's spectrum is erased."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from allweather.agents import sac
from allweather.agents.pixel import pixel_agent
from allweather.core.bounds import Share

Ring = Literal["square", "round"]

MAX_RADIUS = 0.5
MAX_WIDTHS = {"square": 0.05, "round": 0.035}


@dataclass(frozen=True)
class Settings(sac.Settings):
    """SRM.

    Attributes:
        mask_chance: The chance that a batch of views is masked.
        ring: The shape of the mask.
    """

    mask_chance: Share = 0.5
    ring: Ring = "square"


def erase_ring(x: Tensor, radius: Tensor, width: Tensor, ring: Ring = "square") -> Tensor:
    """Zeroes the frequencies of (B, C, H, W) in [radius, radius + width), in cycles a pixel.

    The result may leave [0, 1]: a radius of 0 takes the mean away.
    """
    v = torch.fft.fftfreq(x.shape[-2], device=x.device).abs()[:, None]
    u = torch.fft.rfftfreq(x.shape[-1], device=x.device)
    frequency = torch.maximum(u, v) if ring == "square" else torch.hypot(u, v)
    is_kept = (frequency < radius) | (frequency >= radius + width)
    return torch.fft.irfft2(torch.fft.rfft2(x) * is_kept, x.shape[-2:])


def random_spectrum_mask(x: Tensor, chance: float, ring: Ring) -> Tensor:
    """Erases one ring from the whole batch, or none."""
    coin, radius, width = torch.rand(3, device=x.device)
    radius = (MAX_RADIUS * radius).round(decimals=2)
    width = (MAX_WIDTHS[ring] * width).round(decimals=2) * (coin < chance)
    return erase_ring(x, radius, width, ring).contiguous(memory_format=torch.channels_last)


class Srm(sac.Sac):
    def views(self, obs: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        cfg = self.settings
        obs, next_obs = (
            random_spectrum_mask(view, cfg.mask_chance, cfg.ring)
            for view in super().views(obs, next_obs)
        )
        return obs, next_obs


PRESETS = {"default": Settings(), "small": Settings(**sac.small()), "debug": Settings(**sac.DEBUG)}
SRM = pixel_agent(Srm, PRESETS)
