"""TD-MPC2 (Hansen et al. 2024): a latent model learnt from rewards, values and consistency."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from annotated_types import Ge
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.base import Batch, Metrics, PresetFrames
from allweather.agents.blocks.layers import frozen_copy, soft_update
from allweather.agents.blocks.returns import percentile_range
from allweather.agents.pixel import PixelLearner, pixel_agent
from allweather.agents.schedule import STACK_DEBUG, STACK_SMALL, Magnitude, Sizes, StackSchedule
from allweather.agents.setup import Setup
from allweather.agents.tdmpc2.model import GROUP, Net
from allweather.compute.weights import Weights
from allweather.core.bounds import Count, Natural, Share
from allweather.core.errors import InputError, check_int

WEIGHTS = {"reward_loss": 0.1, "value_loss": 0.1, "termination_loss": 1}
ENTROPY_WEIGHT = 1e-4
CLIP = 20


@dataclass(frozen=True)
class Settings(StackSchedule):
    """TD-MPC2. None means the published value for the task.

    Attributes:
        latent: The size of z, a multiple of 8.
        critics: Q networks, of which two at random give each value.
        horizon: Steps that are learnt from and planned over.
        consistency_weight: How much the loss on the predicted latents counts.
        encoder_rate: The encoder's learning rate.
        termination: Whether to learn where episodes end, and plan for it. None means only in
            your own environment.
        iterations: Rounds of MPPI.
        samples: Sequences of actions that each round scores.
        policy_samples: Those among them that come from the policy.
        elites: The best ones, to which the next round's distribution is fitted.
    """

    warmup_steps: Natural | None = None
    first_updates: Natural | None = None
    shift: Natural = 3
    kernels: Sizes = (7, 5, 3, 3)
    strides: Sizes = (2, 2, 2, 1)
    latent: Count = 512
    width: Count = 512
    critics: Annotated[int, Ge(2)] = 5
    horizon: Count = 3
    consistency_weight: Magnitude = 20.0
    rate: Share = 3e-4
    encoder_rate: Share = 9e-5
    discount: Share | None = None  # type: ignore[assignment]
    termination: bool | None = None
    iterations: Count | None = None
    samples: Count = 512
    policy_samples: Count = 24
    elites: Count = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.latent % GROUP:
            raise InputError(f"latent must be a multiple of {GROUP}; got {self.latent}.")
        check_int("policy_samples", self.policy_samples, 1, self.samples - 1)
        check_int("elites", self.elites, 1, self.samples)

    def published(self, setup: Setup) -> dict[str, Any]:
        return {
            "warmup_steps": max(1000, 5 * setup.episode_steps),
            "discount": min(max(1 - 5 / setup.episode_steps, 0.95), 0.995),
            "termination": setup.task.may_terminate,
            "iterations": 8 if setup.actions.size >= 20 else 6,
        }


class TdMpc2(PixelLearner):
    Net = Net
    scale: Tensor

    def __init__(self, settings: Any, setup: Setup) -> None:
        super().__init__(settings, setup)
        net = self.net
        self.window = (settings.stack - 1, settings.horizon)
        self.critic_target = frozen_copy(net.critics)
        self.register_buffer("scale", torch.ones(()))
        encoder = nn.ModuleList([net.convs, net.projection])
        heads = nn.ModuleList([net.dynamics, net.reward, net.critics, net.termination])
        groups = [
            {"params": encoder.parameters(), "lr": settings.encoder_rate},
            {"params": heads.parameters()},
        ]
        self.model_optimizer = self.adam(groups, settings.rate)
        self.policy_optimizer = self.adam(net.policy.parameters(), settings.rate, eps=1e-5)

    def cells(self) -> Iterable[nn.Module]:
        return [*self.net.cells(), self.critic_target]

    def start_from(self, policy: Weights, checkpoint: Weights | None) -> None:
        super().start_from(policy, checkpoint)
        if checkpoint is None:
            soft_update(self.critic_target, self.net.critics, 1.0)

    def learn(self, batch: Batch, phase: int) -> Metrics:
        net = self.net
        obs = batch["frames"].unfold(1, self.settings.stack, 1).movedim(-1, 2)  # o_0 to o_H
        steps = {name: column[:, self.settings.stack :] for name, column in batch.items()}
        with torch.no_grad():
            next_z = net.encode(obs[:, 1:].flatten(0, 1)).unflatten(0, steps["rewards"].shape)
            next_q = net.two_values(self.critic_target, next_z, net.sample(next_z)[0]).amin(0)
            target_q = steps["rewards"] + self.settings.discount * ~steps["terminated"] * next_q
        rollout = [net.encode(obs[:, 0])]
        for action in steps["actions"].unbind(1):
            rollout.append(net.next(rollout[-1], action))
        z = torch.stack(rollout, dim=1)
        rho = 0.5 ** torch.arange(z.shape[1], device=z.device)
        metrics = self.update_model(z, next_z, target_q, steps, rho[:-1])
        policy_loss = self.update_policy(z.detach(), rho)
        soft_update(self.critic_target, net.critics, self.settings.tau)
        return metrics | {"policy_loss": policy_loss, "target": target_q.mean()}

    def update_model(
        self, z: Tensor, next_z: Tensor, target_q: Tensor, steps: Batch, rho: Tensor
    ) -> Metrics:
        """Fits the rolled-out z_0 to z_H to the encoded z_1 to z_H, the rewards and the values."""
        net = self.net
        action, reward, valid = (steps[name] for name in ("actions", "rewards", "valid"))
        q = net.critics(z[:, :-1], action, None, True)
        weight = valid * rho  # a window that runs off its episode counts as far as it is valid
        losses = {
            "consistency_loss": weight * (z[:, 1:] - next_z).square().mean(-1),
            "reward_loss": weight * net.twohot.loss(net.reward(z[:, :-1], action), reward),
            "value_loss": weight * net.twohot.loss(q, target_q.expand(q.shape[:-1])).mean(0),
        }
        if net.termination:
            losses["termination_loss"] = valid * F.binary_cross_entropy_with_logits(
                net.termination(z[:, 1:])[..., 0], steps["terminated"].float(), reduction="none"
            )
        means = {name: loss.mean() for name, loss in losses.items()}
        weights = WEIGHTS | {"consistency_loss": self.settings.consistency_weight}
        total = torch.stack([weights[name] * mean for name, mean in means.items()]).sum()
        self.descend(self.model_optimizer, total, CLIP)
        return {name: mean.detach() for name, mean in means.items()}

    def update_policy(self, z: Tensor, rho: Tensor) -> Tensor:
        """Climbs Q, in units of its running spread, and the entropy. Returns the loss."""
        action, log_prob = self.net.sample(z)
        q = self.net.two_values(self.net.critics, z, action, dropout=True).mean(0)
        low, high = percentile_range(q[:, 0])
        self.scale.lerp_((high - low).clamp(min=1), weight=0.01)
        entropy = -self.net.actions.size * log_prob
        loss = -(rho * (q / self.scale + ENTROPY_WEIGHT * entropy)).mean()
        self.descend(self.policy_optimizer, loss, CLIP)
        return loss.detach()


PRESETS = {
    "default": Settings(),
    "robosuite": Settings(env_steps=200_000),
    "small": Settings(
        **STACK_SMALL,
        env_steps=22_000,
        batch_size=32,
        warmup_steps=8000,
        first_updates=1200,
        updates_per_step=0.4,
        stack=2,
        shift=1,
        latent=64,
        width=96,
        critics=2,
        horizon=2,
        consistency_weight=2.0,
        rate=1e-3,
        encoder_rate=1e-3,
        tau=0.02,
        iterations=3,
        samples=64,
        policy_samples=8,
        elites=8,
    ),
    "debug": Settings(
        **STACK_DEBUG, latent=16, critics=3, iterations=2, samples=12, policy_samples=2, elites=4
    ),
}
TDMPC2 = pixel_agent(TdMpc2, PRESETS, {"robosuite": PresetFrames(168, fixed_pixels=True)})
