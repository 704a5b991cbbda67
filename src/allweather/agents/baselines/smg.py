"""SMG (Zhang et al. 2024): two branches draw the foreground and the background apart, and the
critic must not mind what lies outside the mask that joins them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents import sac
from allweather.agents.base import Batch
from allweather.agents.blocks import layers, overlay_pictures, random_overlay
from allweather.agents.blocks.augmentations import random_pictures
from allweather.agents.pixel import pixel_agent
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.media.frames import Size

CONSISTENCY_WEIGHT = 0.5
SWAP_CHANCE = 0.25
AUX_CLIP = 100
WEIGHTS = {"reconstruction": 1, "ratio": 1, "background": 2, "action": 1, "foreground": 0.1}


@dataclass(frozen=True)
class Settings(sac.Settings):
    """SMG.

    Attributes:
        mask_ratio: The share of a frame that the mask should cover. The authors give only the
            walker's, so on another task set it to about the agent's share of the frame.
        ratio_after: Agent steps before the mask is held to that.
        overlays: How many pictures there are to overlay. They are generated training backgrounds.
        decoder_widths: Channels of each branch's decoder, from the smallest maps on.
        aux_rate: The learning rate of the branches and the inverse model.
    """

    batch_size: Count | None = 64
    trunk_width: Count = 256
    mask_ratio: Share = 0.06
    ratio_after: Natural = 1000
    overlays: Count = 512
    decoder_widths: tuple[Count, Count, Count] = (32, 128, 64)
    aux_rate: Share = 1e-3


class Painter(nn.Module):
    """From a stack's projection to a code for each frame, and on to (B, T, `outputs`, H, W)."""

    def __init__(self, settings: Settings, size: Size, outputs: int) -> None:
        super().__init__()
        self.width = settings.trunk_width
        self.codes = nn.Linear(self.width, settings.stack * self.width)
        self.decoder = layers.Upsampler(self.width, settings.decoder_widths, outputs, size)

    def forward(self, h: Tensor) -> Tensor:
        codes = self.codes(h).relu().view(-1, self.width)
        return self.decoder(codes).sigmoid().unflatten(0, (len(h), -1))


def by_frame(obs: Tensor) -> Tensor:
    """From (B, 3·T, H, W) to (B, T, 3, H, W)."""
    return obs.unflatten(1, (-1, 3))


def l1(image: Tensor, target: Tensor) -> Tensor:
    """The mean error in grey levels, of images in [0, 1]. The weights are for that scale."""
    return 255 * F.l1_loss(image, target)


class Smg(sac.Sac):
    pictures: Tensor

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        size, width = self.net.size, settings.trunk_width
        self.register_buffer(
            "pictures", overlay_pictures(settings.overlays, size), persistent=False
        )
        self.painter = Painter(settings, size, 4)
        encoder = settings.make_encoder(size).apply(sac.delta_orthogonal)
        trunk = layers.trunk(encoder.features, width).apply(layers.orthogonal)
        self.background = nn.Sequential(encoder, trunk, Painter(settings, size, 3))
        self.inverse = layers.Mlp(
            2 * width, settings.width, 2, setup.actions.size, layers.relu_layer
        )
        parts = self.net.encoder, self.critic.trunk, self.painter, self.background, self.inverse
        group = {"params": sac.weights_of(*parts), "clip": AUX_CLIP}
        self.aux_optimizer = self.adam([group], settings.aux_rate)

    def foreground(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """Returns F, (B, T, 3, H, W), and its mask M, (B, T, 1, H, W)."""
        image, mask = self.painter(h).split([3, 1], 2)
        return image, mask

    def swap_background(self, obs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Returns M·o + (1 − M)·I, which is like `obs`, and the pictures I."""
        pictures = random_pictures(obs, self.pictures)
        swapped = by_frame(pictures).lerp(by_frame(obs), mask.detach())
        return swapped.flatten(1, 2), pictures

    def augment(self, obs: Tensor, swapped: Tensor) -> Tensor:
        """õ: the whole batch has its background swapped, or else an overlay."""
        swaps = torch.rand((), device=obs.device) < SWAP_CHANCE
        return random_overlay(obs, self.pictures).where(~swaps, swapped)

    def critic_loss(self, obs: Tensor, action: Tensor, target_q: Tensor) -> Tensor:
        """L(obs) + ½·consistency, whose gradient passes through the augmented side alone."""
        features = self.net.encoder(obs)
        with torch.no_grad():
            _, mask = self.foreground(self.critic.trunk(features))
        augmented = self.augment(obs, self.swap_background(obs, mask)[0])
        q = self.critic(features, action)
        consistency = sac.twin_mse(self.q(augmented, action), q.detach())
        return sac.twin_mse(q, target_q) + CONSISTENCY_WEIGHT * consistency

    def aux_terms(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Mapping[str, Tensor]:
        cfg = self.settings
        h = self.h(obs)
        image, mask = self.foreground(h)
        swapped, pictures = self.swap_background(obs, mask)
        other_image, other_mask = self.foreground(self.h(self.augment(obs, swapped)))
        ratio = (mask.mean((2, 3, 4)) - cfg.mask_ratio).square().mean()
        return {
            "reconstruction": l1(self.background(obs).lerp(image, mask), by_frame(obs)),
            "ratio": ratio * (self.net.agent_steps > cfg.ratio_after),
            "background": l1(self.background(swapped), by_frame(pictures)),
            "action": F.mse_loss(self.inverse(h, self.h(next_obs)), action),
            "foreground": l1(other_mask * other_image, (mask * image).detach()),
        }

    def aux_loss(self, batch: Batch, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        terms = self.aux_terms(obs, action, next_obs)
        return torch.stack([WEIGHTS[name] * term for name, term in terms.items()]).sum()


PRESETS = {
    "default": Settings(),
    "small": Settings(**sac.small(env_steps=12_000), decoder_widths=(8, 8, 4), aux_rate=3e-4),
    "debug": Settings(**sac.DEBUG, overlays=4, decoder_widths=(2, 2, 2), ratio_after=50),
}
SMG = pixel_agent(Smg, PRESETS)
