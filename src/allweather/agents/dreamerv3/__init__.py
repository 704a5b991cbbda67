"""DreamerV3 (Hafner et al. 2025): a world model, and an actor-critic that learns inside it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks.layers import frozen_copy, soft_update
from allweather.agents.blocks.returns import lambda_returns, percentile_range
from allweather.agents.dreamerv3.layers import Head
from allweather.agents.dreamerv3.model import BINS, Net, free_kl, one_hot
from allweather.agents.dreamerv3.settings import FRAMES, PRESETS, Settings
from allweather.agents.pixel import WorldModelLearner, pixel_agent
from allweather.agents.samplers import SequenceSampler
from allweather.agents.setup import Setup
from allweather.rollout.runner import Columns, Episode

WEIGHTS = {"representation_loss": 0.1, "replay_critic_loss": 0.3}
SLOW_CRITIC_TAU = 0.02
RETURN_SCALE_TAU = 0.01
BETA1 = 0.9
BETA2 = 0.999


class LaProp(torch.optim.Optimizer):
    """Adaptive gradient clipping, then LaProp, which normalises a gradient before its momentum.

    `lr` is reached linearly from 0 over `warmup` steps. Nothing in a step is read on the host.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, warmup: int) -> None:
        # `capturable` has a loaded step count go to its parameter's device.
        super().__init__(parameters, {"lr": lr, "warmup": warmup, "capturable": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights = group["params"]
        if not self.state:
            for weight in weights:
                self.state[weight] = {"m": torch.zeros_like(weight), "v": torch.zeros_like(weight)}
            self.state[weights[0]]["step"] = weights[0].new_zeros(())
        g = [weight.grad for weight in weights]
        m, v = ([self.state[weight][key] for weight in weights] for key in "mv")
        step = self.state[weights[0]]["step"].add_(1)

        max_norm = 0.3 * torch.stack(torch._foreach_norm(weights)).clamp(min=1e-3)
        excess = (torch.stack(torch._foreach_norm(g)) / max_norm).clamp(min=1)
        torch._foreach_div_(g, excess.unbind())
        torch._foreach_mul_(v, BETA2)
        torch._foreach_addcmul_(v, g, g, 1 - BETA2)
        rms = torch._foreach_div(v, 1 - BETA2**step)
        torch._foreach_sqrt_(rms)
        torch._foreach_add_(rms, 1e-20)
        torch._foreach_lerp_(m, torch._foreach_div(g, rms), 1 - BETA1)
        warmup = ((step - 1) / group["warmup"]).clamp(max=1) if group["warmup"] else 1
        step_size = group["lr"] * warmup / (1 - BETA1**step)
        torch._foreach_sub_(weights, torch._foreach_mul(m, step_size))


class DreamerV3(WorldModelLearner):
    Net = Net
    takes_discrete = True
    starts_random = False
    percentiles: Tensor

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        # The leading row supplies the state that a sequence starts from.
        self.sampler = SequenceSampler(1, settings.length - 1, latents=("h", "z"))
        self.critic = Head(sum(self.net.sizes), settings.width, settings.layers, BINS, scale=0)
        self.slow_critic = frozen_copy(self.critic)
        self.register_buffer("percentiles", torch.zeros(2))
        actor_lr = settings.rate * settings.actor_share
        self.optimizers = [
            LaProp(self.model_weights(), settings.rate, settings.rate_warmup),
            LaProp(self.critic.parameters(), settings.rate, settings.rate_warmup),
            LaProp(self.net.actor.parameters(), actor_lr, settings.rate_warmup),
        ]

    def learn(self, batch: Batch, phase: int) -> Metrics:
        h = batch["h"][:, 0].float()
        z = one_hot(batch["z"][:, 0], self.net.settings.classes).flatten(1)
        rows = {name: column[:, 1:] for name, column in batch.items()}
        actions = self.net.vectors(rows["actions"])
        h, z, posterior = self.net.observe(h, z, rows["frames"], actions, rows["first"])
        s = torch.cat([h, z], dim=-1)
        self.new_latents = self._pack(h.detach(), z.detach())
        losses = self.model_losses(rows, s, posterior, self.net.prior(h))
        metrics: Metrics = {}
        if phase:
            imagined, returns, metrics = self.imagination_losses(s.detach().flatten(0, 1))
            replayed = self.replay_critic_loss(rows, s, returns.view(s.shape[:2]))
            losses |= imagined | {"replay_critic_loss": replayed}
        means = self.update_networks(losses, self.optimizers if phase else self.optimizers[:1])
        soft_update(self.slow_critic, self.critic, SLOW_CRITIC_TAU)
        return {name: value.detach() for name, value in (means | metrics).items()}

    def update_networks(self, losses: Metrics, optimizers: Iterable[Any]) -> Metrics:
        """Descends the weighted sum of all terms in one backward pass. Returns their means."""
        means = {name: loss.mean() for name, loss in losses.items()}
        weights = WEIGHTS | {"reward_loss": self.settings.reward_weight}
        total = torch.stack([weights.get(name, 1) * mean for name, mean in means.items()]).sum()
        with torch.autocast(total.device.type, enabled=False):
            self.zero_grad()
            total.backward()
            for optimizer in optimizers:
                optimizer.step()
        return means

    def model_losses(self, rows: Batch, s: Tensor, posterior: Tensor, prior: Tensor) -> Metrics:
        """Returns each term for each step, (B, T)."""
        cont = self.settings.discount * ~rows["terminated"]
        return {
            "image_loss": (self.net.decode(s) - rows["frames"] / 255).square().sum((2, 3, 4)),
            "reward_loss": self.net.twohot.loss(self.net.reward(s), rows["rewards"]),
            "continue_loss": F.binary_cross_entropy_with_logits(
                self.net.continue_head(s)[..., 0], cont, reduction="none"
            ),
            "dynamics_loss": free_kl(posterior.detach(), prior, self.settings.free_nats),
            "representation_loss": free_kl(posterior, prior.detach(), self.settings.free_nats),
        }

    def imagination_losses(self, start: Tensor) -> tuple[Metrics, Tensor, Metrics]:
        """Returns the actor's and the critic's losses, each start's return, and metrics."""
        net = self.net
        with torch.no_grad():
            states = [start]
            actions = []
            for _ in range(self.settings.horizon):
                actions.append(net.policy(states[-1]).sample())
                states.append(net.predict(states[-1], actions[-1]))
            s = torch.stack(states, dim=1)
            action = torch.stack(actions, dim=1)
            reward = net.twohot.mean(net.reward(s))
            cont = net.continue_head(s)[..., 0].sigmoid()  # it has learnt the discount too
            weight = cont.cumprod(1)[:, :-1]
        logits = self.critic(s)
        value = net.twohot.mean(logits.detach())
        returns = lambda_returns(reward, cont, value, self.settings.return_lambda)

        self.percentiles.lerp_(torch.stack(percentile_range(returns)), RETURN_SCALE_TAU)
        return_scale = (self.percentiles[1] - self.percentiles[0]).clamp(min=1)
        policy = net.policy(s[:, :-1])
        advantage = (returns - value[:, :-1]) / return_scale
        entropy = policy.entropy()
        objective = policy.log_prob(action) * advantage + self.settings.entropy_weight * entropy
        losses = {
            "actor_loss": -weight * objective,
            "critic_loss": weight * self._critic_loss(logits[:, :-1], s[:, :-1], returns),
        }
        return losses, returns[:, 0], {"entropy": entropy.mean(), "value": value.mean()}

    def replay_critic_loss(self, rows: Batch, s: Tensor, imagined: Tensor) -> Tensor:
        """The critic's loss on real rewards, which bootstrap from the imagined returns."""
        discount = self.settings.discount * ~rows["terminated"]
        return_lambda = self.settings.return_lambda * ~rows["last"]
        returns = lambda_returns(rows["rewards"], discount, imagined, return_lambda)
        return ~rows["last"][:, :-1] * self._critic_loss(self.critic(s[:, :-1]), s[:, :-1], returns)

    def _critic_loss(self, logits: Tensor, s: Tensor, returns: Tensor) -> Tensor:
        with torch.no_grad():
            slow = self.net.twohot.mean(self.slow_critic(s))
        return self.net.twohot.loss(logits, returns) + self.net.twohot.loss(logits, slow)

    def _pack(self, h: Tensor, z: Tensor) -> dict[str, Tensor]:
        classes = z.unflatten(-1, (-1, self.settings.classes)).argmax(-1)
        return {"h": h.half(), "z": classes.short()}

    def latents(self, episode: Episode) -> dict[str, Tensor]:
        states = self._explorer.states[: episode.length]
        # The last row was never acted on. What follows it starts afresh, so any state will do.
        h, z = (torch.stack([s[i][episode.index] for s in (*states, states[-1])]) for i in (0, 1))
        return self._pack(h, z)

    def stored(self, episode: Columns) -> dict[str, Any]:
        rows = len(episode["rewards"])
        return super().stored(episode) | self._pack(*(torch.zeros(rows, n) for n in self.net.sizes))

    def cells(self) -> Iterable[nn.Module]:
        return [*self.net.cells(), self.net.reward, self.critic, self.slow_critic]

    @classmethod
    def row_bytes(cls, settings: Settings, setup: Setup) -> int:
        return super().row_bytes(settings, setup) + 2 * (settings.deter + settings.latents)


DREAMERV3 = pixel_agent(DreamerV3, PRESETS, FRAMES)
