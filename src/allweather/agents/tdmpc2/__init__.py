"""TD-MPC2 (Hansen et al. 2024): a latent model learnt from rewards, values and consistency."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks.layers import follow, frozen_copy
from allweather.agents.blocks.returns import percentile_range
from allweather.agents.pixel import PixelLearner, pixel_agent
from allweather.agents.setup import Setup
from allweather.agents.tdmpc2.model import Net
from allweather.agents.tdmpc2.settings import PRESETS
from allweather.compute.weights import Weights

RHO = 0.5
WEIGHTS = {"reward_loss": 0.1, "value_loss": 0.1, "termination_loss": 1}
ENTROPY_WEIGHT = 1e-4
SCALE_RATE = 0.01
CLIP = 20


class TdMpc2(PixelLearner):
    Net = Net
    scale: Tensor

    def __init__(self, settings: Any, setup: Setup) -> None:
        super().__init__(settings, setup)
        net, self.window = self.net, (settings.stack - 1, settings.horizon)
        self.target = frozen_copy(net.critics)
        self.register_buffer("scale", torch.ones(()))
        encoder = nn.ModuleList([net.convs, net.projection])
        heads = nn.ModuleList([net.dynamics, net.reward, net.critics, net.termination])
        groups = [
            {"params": encoder.parameters(), "lr": settings.encoder_rate},
            {"params": heads.parameters()},
        ]
        self.model_adam = self.adam(groups, settings.rate)
        self.policy_adam = self.adam(net.policy.parameters(), settings.rate, eps=1e-5)

    def cells(self) -> Iterable[nn.Module]:
        return [*self.net.cells(), self.target]

    def start_from(self, policy: Weights, checkpoint: Weights | None) -> None:
        super().start_from(policy, checkpoint)
        if checkpoint is None:
            follow(self.target, self.net.critics, 1.0)

    def learn(self, batch: Batch, phase: int) -> Metrics:
        net, stack = self.net, self.settings.stack
        stacks = batch["frames"].unfold(1, stack, 1).movedim(-1, 2)  # o_0 to o_H
        action, reward, terminated, valid = (
            batch[key][:, stack:] for key in ("actions", "rewards", "terminated", "valid")
        )
        with torch.no_grad():
            seen = net.encode(stacks[:, 1:].flatten(0, 1)).unflatten(0, reward.shape)
            y = self.td_target(seen, reward, terminated)

        rollout = [net.encode(stacks[:, 0])]
        for a in action.unbind(1):
            rollout.append(net.next(rollout[-1], a))
        z = torch.stack(rollout, dim=1)
        q = net.critics(z[:, :-1], action, None, True)
        # A window that runs off its episode counts only as far as it is valid.
        rho = RHO ** torch.arange(z.shape[1], device=z.device)
        weight = valid * rho[:-1]
        losses = {
            "consistency_loss": weight * (z[:, 1:] - seen).square().mean(-1),
            "reward_loss": weight * net.twohot.loss(net.reward(z[:, :-1], action), reward),
            "value_loss": weight * net.twohot.loss(q, y.expand(q.shape[:-1])).mean(0),
        }
        if net.termination:
            logit = net.termination(z[:, 1:])[..., 0]
            error = F.binary_cross_entropy_with_logits(logit, terminated.float(), reduction="none")
            losses["termination_loss"] = valid * error
        means = {name: loss.mean() for name, loss in losses.items()}
        weights = WEIGHTS | {"consistency_loss": self.settings.consistency_weight}
        total = torch.stack([weights[name] * mean for name, mean in means.items()]).sum()
        self.descend(self.model_adam, total, CLIP)

        metrics = means | {"policy_loss": self._improve_policy(z.detach(), rho), "target": y.mean()}
        follow(self.target, net.critics, self.settings.target_rate)
        return {name: value.detach() for name, value in metrics.items()}

    def td_target(self, later: Tensor, reward: Tensor, terminated: Tensor) -> Tensor:
        value = self.net.two_values(self.target, later, self.net.sample(later)[0]).amin(0)
        return reward + self.settings.discount * ~terminated * value

    def _improve_policy(self, z: Tensor, rho: Tensor) -> Tensor:
        net = self.net
        action, log_density = net.sample(z)
        q = net.two_values(net.critics, z, action, dropout=True).mean(0)
        low, high = percentile_range(q[:, 0])
        self.scale.lerp_((high - low).clamp(min=1), SCALE_RATE)
        entropy = -net.actions.size * log_density
        loss = -(rho * (q / self.scale + ENTROPY_WEIGHT * entropy)).mean()
        self.descend(self.policy_adam, loss, CLIP)
        return loss


TDMPC2 = pixel_agent(TdMpc2, PRESETS)
