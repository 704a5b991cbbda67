"""World models that split their latent into what the policy needs and what it does not.

`belief`, `denoised`, `tia` and `ifactor` each hold one. Here are the settings and the update that
they share, which are the first Dreamer's (Hafner et al. 2020): the model, the actor, the critic.
"""

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks.aids import CentroidEncoder
from allweather.agents.blocks.distributions import Gaussian, kl
from allweather.agents.blocks.returns import lambda_returns
from allweather.agents.factored.layers import Convolutions, Encoder, centred, glorot
from allweather.agents.factored.model import Latents, map_latents, to_gaussian
from allweather.agents.pixel import WorldModelLearner
from allweather.agents.samplers import Sampler
from allweather.agents.schedule import DEBUG, Magnitude, ModelSchedule
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Share
from allweather.core.errors import InputError
from allweather.envs.registry import base_name
from allweather.media.frames import Size

SIDES = (32, 64, 96)
# The β of Denoised MDP and of the belief model under each suite, and the exceptions.
SUITE_BETAS = {"clean": 1.0, "video-uniform": 0.125, "video-diverse": 0.25}
TASK_BETAS = {("ball-in-cup-catch", "video-uniform"): 0.25, ("cheetah-run", "video-diverse"): 0.125}
ROBODESK_BETA = 0.125


@dataclass(frozen=True)
class FactoredSettings(ModelSchedule):
    """A Gaussian world model with an actor-critic.

    Attributes:
        depth: Channels of the first convolution. Each later one doubles them.
        embedding: Features that the encoder makes of a frame.
        actor_layers: Hidden layers of the actor.
        critic_layers: Hidden layers of the critic.
        image_weight: How much the image's likelihood counts.
        termination: Whether to learn where episodes end. None means only in your own environment.
        model_rate: The world model's learning rate.
        actor_rate: The actor's.
        critic_rate: The critic's.
        init_std: The actor's deviation at the start, before its tanh.
        action_noise: The deviation of the noise that is added to actions in training.
        glorot: Whether weights start as Glorot's, as in TensorFlow, and not as PyTorch's own.
    """

    batch_size: Count | None = 50
    updates_per_step: Magnitude = 0.2
    depth: Count = 32
    embedding: Count = 1024
    actor_layers: Count = 4
    critic_layers: Count = 3
    image_weight: Magnitude = 1.0
    termination: bool | None = None
    model_rate: Share = 6e-4
    actor_rate: Share = 8e-5
    critic_rate: Share = 8e-5
    init_std: Annotated[float, Interval(ge=0.01, le=100)] = 5.0
    action_noise: Magnitude = 0.3
    glorot: bool = True

    def frame_size(self, task_size: Size, side: int | None = None) -> Size:
        return task_size if task_size[0] == task_size[1] in SIDES else (self.side, self.side)

    def make_encoder(self, size: Size) -> Encoder:
        """Builds the published encoder, or the aid."""
        if self.moments:
            return Encoder(CentroidEncoder(size, self.moments), self.embedding)
        return Encoder(Convolutions(size[0], self.depth), self.embedding)

    def published(self, setup: Setup) -> dict[str, Any]:
        return {
            "warmup_steps": 5000 // (setup.spec.action_repeat or 1),
            "termination": setup.task.may_terminate,
        }

    def for_task(self, setup: Setup) -> Self:
        if setup.spec.size not in [(side, side) for side in SIDES]:
            raise InputError(
                f"This world model takes square frames of 32, 64 or 96 px; got {setup.spec.size}. "
                "Choose one with --size."
            )
        return super().for_task(setup)


def published_beta(setup: Setup) -> float:
    """A suite that the papers lack takes that of video-diverse."""
    if base_name(setup.task.name) == "robodesk-tv":
        return ROBODESK_BETA
    suite = setup.config.suite.name
    if "video-uniform" in suite:
        suite = "video-uniform"
    elif suite != "clean":
        suite = "video-diverse"
    return TASK_BETAS.get((setup.task.name, suite), SUITE_BETAS[suite])


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    """The mean of (B, T) values over the rows that lie inside their episode."""
    return (x * valid).sum() / valid.sum()


class FactoredLearner(WorldModelLearner):
    """A subclass writes `model_loss`. Its sequences lie in one episode, and start from zeros."""

    clip = 100.0

    def __init__(self, settings: Any, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.sampler = Sampler(0, settings.length - 1, inside=True)
        self.critic = self.net.new_head(self.net.state_size, settings.critic_layers)
        if settings.glorot:
            self.apply(glorot)
        groups = [{"params": params, "clip": clip} for params, clip in self.model_groups()]
        self.model_optimizer = self.adam(groups, settings.model_rate)
        self.actor_optimizer = self.adam(self.net.actor.parameters(), settings.actor_rate)
        self.critic_optimizer = self.adam(self.critic.parameters(), settings.critic_rate)

    def adam(self, parameters: Iterable[Any], lr: float, **options: Any) -> torch.optim.Adam:
        return super().adam(parameters, lr, eps=1e-7, **options)

    def model_groups(self) -> Iterable[tuple[list[nn.Parameter], float]]:
        """Yields the world model's weights, in groups whose gradients are clipped apart."""
        yield self.model_weights(), self.clip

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

    def posterior_and_prior(self, name: str, latents: Latents) -> tuple[Gaussian, Gaussian]:
        h, _, mean, std = latents[name]
        return Gaussian(mean, std), to_gaussian(self.net.prior(name, h, latents))

    def divergence(self, name: str, latents: Latents) -> Tensor:
        """Returns a block's KL(posterior ‖ prior) at each step."""
        return kl(*self.posterior_and_prior(name, latents))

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
        self.descend(self.actor_optimizer, actor_loss, self.clip)
        error = self.critic(states[:, :-1].detach())[..., 0] - returns.detach()
        critic_loss = 0.5 * (weight * error.square()).mean()
        self.descend(self.critic_optimizer, critic_loss, self.clip)
        return {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy.mean()}


SMALL: dict[str, Any] = {
    "env_steps": 44_000,
    "envs": 16,
    "least_repeat": 2,
    "batch_size": 16,
    "warmup_steps": 6000,
    "first_updates": 400,
    "model_only_updates": 700,
    "updates_per_step": 0.1,
    "eval_every": 4000,
    "length": 6,
    "moments": 1,
    "depth": 8,
    "embedding": 64,
    "width": 96,
    "actor_layers": 2,
    "critic_layers": 2,
    "image_weight": 8.0,
    "reward_weight": 500.0,
    "horizon": 6,
    "model_rate": 2e-3,
    "actor_rate": 3e-4,
    "critic_rate": 1e-3,
    "discount": 0.85,
    "entropy_weight": 0.05,
    "init_std": 1.0,
    "glorot": True,
}
"""What the `small` presets share."""

TINY: dict[str, Any] = DEBUG | {
    "length": 4,
    "depth": 2,
    "embedding": 8,
    "width": 8,
    "actor_layers": 1,
    "critic_layers": 1,
    "horizon": 3,
}
"""What the `debug` presets share."""
