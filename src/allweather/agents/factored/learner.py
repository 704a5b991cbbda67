"""The update that the factored world models share: the model, then the actor, then the critic."""

import abc
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks.distributions import Gaussian, kl
from allweather.agents.blocks.returns import lambda_returns
from allweather.agents.factored.layers import centred, glorot
from allweather.agents.factored.model import Latents, map_latents, to_gaussian
from allweather.agents.pixel import WorldModelLearner
from allweather.agents.samplers import Sampler
from allweather.agents.setup import Setup

CLIP = 100.0


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    """The mean of (B, T) values over the rows that lie inside their episode."""
    return (x * valid).sum() / valid.sum()


class FactoredLearner(WorldModelLearner):
    """A subclass writes `model_loss`. Its sequences lie in one episode, and start from zeros."""

    def __init__(self, settings: Any, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.sampler = Sampler(0, settings.length - 1, inside=True)
        self.critic = self.net.new_head(self.net.state_size, settings.critic_layers)
        self.apply(glorot)
        groups = [{"params": params, "clip": clip} for params, clip in self.model_groups()]
        self.model_optimizer = self.adam(groups, settings.model_rate)
        self.actor_optimizer = self.adam(self.net.actor.parameters(), settings.actor_rate)
        self.critic_optimizer = self.adam(self.critic.parameters(), settings.critic_rate)

    def adam(self, parameters: Iterable[Any], lr: float, **options: Any) -> torch.optim.Adam:
        return super().adam(parameters, lr, eps=1e-7, **options)

    def model_groups(self) -> Iterable[tuple[list[nn.Parameter], float]]:
        """Yields the world model's weights, in groups whose gradients are clipped apart."""
        yield self.model_weights(), CLIP

    @abc.abstractmethod
    def model_loss(self, batch: Batch, latents: Latents) -> tuple[Tensor, Metrics]:
        """Returns the world model's loss on a filtered batch, and its terms for the log."""

    def image_loss(self, decoded: Tensor, batch: Batch) -> Tensor:
        """A unit Gaussian's negative log-likelihood, summed over the pixels."""
        error = (decoded - centred(batch["frames"])).square().sum((2, 3, 4))
        return 0.5 * masked_mean(error, batch["valid"])

    def reward_loss(self, predicted: Tensor, batch: Batch) -> Tensor:
        """A unit Gaussian's negative log-likelihood, on the rows that have a step before them."""
        error = (predicted - batch["rewards"][:, 1:]).square()
        return 0.5 * masked_mean(error, batch["valid"][:, 1:])

    def predict_rewards(self, latents: Latents, batch: Batch) -> Tensor:
        """Returns the state's rewards for all rows but the first."""
        states = self.net.state(latents)[:, 1:]
        return self.net.reward(states, batch["actions"][:, 1:], self.net.state(latents)[:, :-1])

    def prior(self, name: str, latents: Latents) -> Gaussian:
        return to_gaussian(self.net.prior(name, latents[name].h, latents))

    def divergence(self, name: str, latents: Latents) -> Tensor:
        """Returns a block's KL(posterior ‖ prior) at each step."""
        return kl(latents[name].gaussian, self.prior(name, latents))

    def learn(self, batch: Batch, phase: int) -> Metrics:
        latents = self.net.observe(batch["frames"], batch["actions"])
        metrics = self.update_model(batch, latents)
        if phase:
            start = map_latents(latents, lambda x: x.detach().flatten(0, 1))
            alive = batch["valid"] & ~batch["terminated"]
            metrics |= self.update_actor_critic(start, alive.flatten())
        return {name: value.detach() for name, value in metrics.items()}

    def update_model(self, batch: Batch, latents: Latents) -> Metrics:
        loss, metrics = self.model_loss(batch, latents)
        if self.net.continue_head:
            logit = self.net.continue_head(self.net.state(latents))[..., 0]
            cont = (~batch["terminated"]).float()
            error = F.binary_cross_entropy_with_logits(logit, cont, reduction="none")
            metrics["continue_loss"] = masked_mean(error, batch["valid"])
            loss = loss + metrics["continue_loss"]
        self.descend(self.model_optimizer, loss)
        return metrics

    def update_actor_critic(self, start: Latents, alive: Tensor) -> Metrics:
        """Improves the actor through the dynamics, and the critic on the same imagined steps."""
        net = self.net
        path, actions, log_probs = net.imagine(start)
        states = path[:, 1:]
        reward = net.reward(states, actions, path[:, :-1])
        discount = torch.full_like(reward, self.settings.discount)
        if net.continue_head:
            discount = discount * net.continue_head(states)[..., 0].sigmoid()
        value = self.critic(states)[..., 0]
        # Here a return includes its own state's reward: R_t = r_t + d_t·[(1 − λ)·v + λ·R]_{t+1}.
        return_lambda = self.settings.return_lambda
        returns = lambda_returns(reward.roll(1, 1), discount.roll(1, 1), value, return_lambda)
        weight = F.pad(discount[:, :-2].detach(), (1, 0), value=1.0).cumprod(1)
        weight = weight * (alive / alive.float().mean())[:, None]

        entropy = -log_probs[:, :-1]
        actor_loss = -(weight * (returns + self.settings.entropy_weight * entropy)).mean()
        self.descend(self.actor_optimizer, actor_loss, CLIP)
        error = self.critic(states[:, :-1].detach())[..., 0] - returns.detach()
        critic_loss = 0.5 * (weight * error.square()).mean()
        self.descend(self.critic_optimizer, critic_loss, CLIP)
        return {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy.mean()}
