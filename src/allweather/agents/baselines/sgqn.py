"""SGQN (Bertoin et al. 2022): the critic must do with the pixels that its own gradient points to,
and the encoder must find those again under an overlay.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents import sac
from allweather.agents.base import Batch
from allweather.agents.blocks import layers, overlay_pictures, random_overlay
from allweather.agents.pixel import pixel_agent
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Share

CONSISTENCY_WEIGHT = 0.5


@dataclass(frozen=True)
class Settings(sac.Settings):
    """SGQN.

    Attributes:
        quantile: The share of a frame's pixels that its mask leaves out. None means the authors':
            0.9, and 0.98 on cartpole.
        critic_decay: The weight decay of the critic and the encoder.
        overlays: How many pictures there are to overlay. They are generated training backgrounds.
        decoder_widths: Channels of the decoder of masks, from the smallest maps on.
        aux_rate: Its learning rate.
    """

    quantile: Share | None = None
    critic_decay: Share = 0.0
    overlays: Count = 512
    decoder_widths: tuple[Count, Count, Count] = (32, 128, 64)
    aux_rate: Share = 3e-4

    def published(self, setup: Setup) -> dict[str, Any]:
        quantile = 0.98 if setup.task.name.startswith("cartpole-") else 0.9
        return super().published(setup) | {"quantile": quantile}


def guided(net: nn.Sequential, x: Tensor) -> Tensor:
    """Runs `net` so that its ReLUs pass only positive gradients back. `net` is left as it is."""
    for layer in net:
        x = layer(x)
        if isinstance(layer, nn.ReLU):
            x.register_hook(torch.relu)
    return x


def top_pixels(gradient: Tensor, quantile: float) -> Tensor:
    """Marks each frame's pixels whose largest |gradient| over RGB reaches its `quantile`.

    Both are (B, 3·T, H, W). A pixel with no gradient is never marked.
    """
    saliency = gradient.abs().unflatten(1, (-1, 3)).amax(2)
    pixels = saliency.flatten(2)
    count = pixels.shape[2] - math.ceil(quantile * (pixels.shape[2] - 1))
    least = pixels.topk(count, sorted=False).values.amin(2)[..., None, None]
    return ((saliency >= least) & (saliency > 0)).repeat_interleave(3, 1)


class Sgqn(sac.Sac):
    pictures: Tensor

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.critic_optimizer.param_groups[0]["weight_decay"] = settings.critic_decay
        pictures = overlay_pictures(settings.overlays, self.net.size)
        self.register_buffer("pictures", pictures, persistent=False)
        inputs = settings.trunk_width + setup.actions.size
        outputs = 3 * settings.stack
        self.decoder = layers.Upsampler(inputs, settings.decoder_widths, outputs, self.net.size)
        trained = sac.weights_of(self.net.encoder, self.critic.trunk, self.decoder)
        self.aux_optimizer = self.adam(trained, settings.aux_rate)

    def guided_gradient(self, obs: Tensor, action: Tensor) -> Tensor:
        """The gradient of Q₁ in the view, by guided backpropagation. No parameter gets one."""
        obs = obs.detach().requires_grad_()
        encoder = self.net.encoder
        h = self.critic.trunk(layers.flatten_maps(guided(encoder.layers, encoder.prepare(obs))))
        first: Any = self.critic.heads[0]
        return torch.autograd.grad(guided(first.layers, torch.cat([h, action], 1)).sum(), obs)[0]

    def mask(self, obs: Tensor, action: Tensor) -> Tensor:
        return top_pixels(self.guided_gradient(obs, action), self.settings.quantile)

    def critic_loss(self, obs: Tensor, action: Tensor, target_q: Tensor) -> Tensor:
        """L(obs) + ½·consistency, whose gradient passes through both sides."""
        fill = obs.min().lerp(obs.max(), torch.rand((), device=obs.device))
        masked = obs.where(self.mask(obs, action), fill)
        both = torch.cat([obs, masked]).contiguous(memory_format=torch.channels_last)
        q, masked_q = self.q(both, action.repeat(2, 1)).chunk(2, 1)
        return sac.twin_mse(q, target_q) + CONSISTENCY_WEIGHT * sac.twin_mse(q, masked_q)

    def aux_loss(self, batch: Batch, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        h = self.h(random_overlay(obs, self.pictures))
        logits = self.decoder(torch.cat([h, action], 1))
        return F.binary_cross_entropy_with_logits(logits, self.mask(obs, action).float())


PRESETS = {
    "default": Settings(),
    "small": Settings(**sac.small(), decoder_widths=(8, 16, 8)),
    "debug": Settings(**sac.DEBUG, overlays=4, decoder_widths=(2, 2, 2)),
}
SGQN = pixel_agent(Sgqn, PRESETS)
