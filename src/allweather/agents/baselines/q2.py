"""Q² (Liao et al. 2023), with the settings of FTD's version: a behavioural metric on (h, a).

It has no augmentation. It learns what to ignore from rewards, so train it on the distracted frames.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents import sac
from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks import layers
from allweather.agents.blocks.layers import frozen_copy, soft_update
from allweather.agents.pixel import pixel_agent
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.envs.task import Task


@dataclass(frozen=True)
class Settings(sac.Settings):
    """Q².

    Attributes:
        metric_size: The length of φ(h, a).
        metric_noise: The deviation of the noise on its inputs.
        metric_tau: How far its target moves after each auxiliary update.
        aux_rate: The learning rate of φ and ψ.
    """

    replay_rows: Count | None = 100_000
    warmup_steps: Natural | None = 10_000
    shift: Natural = 0
    rate: Share = 3e-4
    metric_size: Count = 32
    metric_noise: Share = 0.05
    metric_tau: Share = 0.05
    aux_rate: Share = 3e-4

    def repeat(self, task: Task) -> int | None:
        if task.name.startswith("finger-"):
            return 1
        return sac.FAMILY_REPEATS.get(task.family, task.action_repeat)


class Metric(nn.Module):
    """φ. The distance of two pairs (h, a) is the L1 distance of their embeddings."""

    def __init__(self, settings: Settings, action_size: int) -> None:
        super().__init__()
        self.noise = settings.metric_noise
        inputs = settings.trunk_width + action_size
        self.net = layers.Mlp(inputs, settings.width, 1, settings.metric_size, layers.relu_layer)

    def forward(self, h: Tensor, action: Tensor) -> Tensor:
        x = torch.cat([h, action], -1)
        return self.net((x + self.noise * torch.randn_like(x)).clamp(-1, 1))


def pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    """From (B, ...) to two (B, B, ...) views, whose entries (i, j) are x_i and x_j."""
    first, second = torch.broadcast_tensors(x[:, None], x[None])
    return first, second


def distance(first: Tensor, second: Tensor) -> Tensor:
    """‖first − sg second‖₁, over the last axis."""
    return (first - second.detach()).abs().sum(-1)


class QSquared(sac.Sac):
    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        size = setup.actions.size
        self.phi = Metric(settings, size).apply(layers.orthogonal)
        self.phi_target = frozen_copy(self.phi)
        self.psi = layers.Mlp(2 * settings.trunk_width, settings.width, 1, size, layers.relu_layer)
        self.psi.apply(layers.orthogonal)
        trained = sac.weights_of(self.net.encoder, self.critic.trunk, self.phi)
        self.aux_optimizer = self.adam(trained, settings.aux_rate)
        self.psi_optimizer = self.adam(self.psi.parameters(), settings.aux_rate)

    def telling_action(self, h: Tensor) -> Tensor:
        """ψ: for each pair of states, the action that tells them apart best. Returns (B, B, A)."""
        first, second = pairs(h)
        return self.psi(first + second, (first - second).abs()).tanh()

    def aux_loss(self, batch: Batch, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        cfg = self.settings
        with torch.no_grad():
            u = self.telling_action(self.h(next_obs))
            next_h = self.critic_target.trunk(self.encoder_target(next_obs))
            ahead = distance(*(self.phi_target(side, u) for side in pairs(next_h)))
            now = F.huber_loss(*pairs(batch["rewards"][:, cfg.stack]), reduction="none")
        return F.mse_loss(
            distance(*pairs(self.phi(self.h(obs), action))), now + cfg.discount * ahead
        )

    def psi_loss(self, h: Tensor) -> Tensor:
        u = self.telling_action(h)
        return -distance(*(self.phi(side, u) for side in pairs(h))).mean()

    def update_aux(self, batch: Batch, obs: Tensor, action: Tensor, next_obs: Tensor) -> Metrics:
        metrics = super().update_aux(batch, obs, action, next_obs)
        with torch.no_grad():
            h = self.h(obs)
        psi_loss = self.psi_loss(h)
        self.descend(self.psi_optimizer, psi_loss)
        soft_update(self.phi_target, self.phi, self.settings.metric_tau)
        return metrics | {"psi_loss": psi_loss.detach()}


PRESETS = {
    "default": Settings(),
    "small": Settings(
        **sac.small(shift=0, env_steps=26_000), rate=1e-3, metric_size=8, aux_rate=1e-4
    ),
    "debug": Settings(**sac.DEBUG, metric_size=4),
}
Q2 = pixel_agent(QSquared, PRESETS)
