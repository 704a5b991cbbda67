"""Soft actor-critic from pixels, as DMC-GB has it (Hansen and Wang 2021)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks import layers, n_step_transition, random_shift, to_channels
from allweather.agents.blocks.distributions import mean_and_log_std, squashed_sample
from allweather.agents.blocks.layers import frozen_copy, soft_update
from allweather.agents.controller import Controller, State, push_frame
from allweather.agents.pixel import PixelLearner
from allweather.agents.schedule import STACK_DEBUG, STACK_SMALL, Sizes, StackSchedule
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.envs.task import Task
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

ACTOR_EVERY = 2

# The published action repeats: of a family of tasks, and the exceptions.
FAMILY_REPEATS = {"dm_control": 4}
TASK_REPEATS = {
    **{f"cartpole-{goal}": 8 for goal in ("balance", "balance-sparse", "two-poles", "three-poles")},
    **{f"cartpole-{goal}": 8 for goal in ("swingup", "swingup-sparse")},
    "finger-spin": 2,
}

DEBUG: dict[str, Any] = {**STACK_DEBUG, "trunk_width": 8}
"""What the `debug` preset of every method on this base starts from."""


def small(**changes: Any) -> dict[str, Any]:
    """The settings of a `small` preset, which learns toy-dot on a CPU."""
    return {
        **STACK_SMALL,
        "env_steps": 14_000,
        "batch_size": 32,
        "warmup_steps": 2000,
        "first_updates": 0,
        "updates_per_step": 0.5,
        "stack": 2,
        "shift": 2,
        "trunk_width": 50,
        "width": 128,
        "alpha_rate": 1e-3,
        "tau": 0.04,
        "encoder_tau": 0.1,
        **changes,
    }


@dataclass(frozen=True)
class Settings(StackSchedule):
    """Soft actor-critic.

    Attributes:
        trunk_width: Features that the actor and the critic make of the encoder's.
        alpha_rate: The learning rate of the entropy's weight.
        encoder_tau: The tau of the target's encoder and trunk. Targets move every second update.
    """

    env_steps: Count | None = None
    batch_size: Count | None = 128
    replay_rows: Count | None = 500_000
    first_updates: Natural | None = None
    kernels: Sizes = (3,) * 11
    strides: Sizes = (2,) + (1,) * 10
    trunk_width: Count = 100
    rate: Share = 1e-3
    alpha_rate: Share = 1e-4
    encoder_tau: Share = 0.05

    side = 84

    def repeat(self, task: Task) -> int | None:
        return TASK_REPEATS.get(task.name, FAMILY_REPEATS.get(task.family, task.action_repeat))

    def published(self, setup: Setup) -> dict[str, Any]:
        return {"env_steps": 500_000 * (setup.spec.action_repeat or 1)}


def delta_orthogonal(module: nn.Module) -> None:
    """For `apply`: a convolution starts as an orthogonal map of each kernel's centre."""
    layers.orthogonal(module)
    if isinstance(module, nn.Conv2d):
        weight = module.weight.detach().zero_()
        middle = module.kernel_size[0] // 2
        centre = nn.init.orthogonal_(torch.empty(weight.shape[:2]), math.sqrt(2))
        weight[:, :, middle, middle] = centre


def twin_mse(q: Tensor, target: Tensor) -> Tensor:
    """Σ_k MSE(q_k, target), of (2, B) values."""
    return (q - target).square().mean(1).sum()


def weights_of(*modules: nn.Module) -> list[nn.Parameter]:
    """Lists the parameters of several modules, for an optimiser."""
    return [parameter for module in modules for parameter in module.parameters()]


class Net(Controller):
    """The encoder and the actor."""

    def __init__(self, settings: Settings, size: Size, actions: Actions) -> None:
        super().__init__(settings, size, actions)
        self.stack = settings.stack
        self.encoder = settings.make_encoder(size)
        self.actor = nn.Sequential(
            layers.trunk(self.encoder.features, settings.trunk_width),
            layers.Mlp(
                settings.trunk_width, settings.width, 2, 2 * actions.size, layers.relu_layer
            ),
        )
        self.apply(delta_orthogonal)

    def view(self, frames: Tensor) -> Tensor:
        """Makes the encoder's input in acting, from (B, stack, H, W, 3) uint8."""
        return to_channels(frames)

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns (B, A) actions and their (B,) log densities."""
        return squashed_sample(*mean_and_log_std(self.actor(features)))

    def act(self, frame: Tensor, state: State, explore: bool) -> tuple[Tensor, State]:
        frames = push_frame(state[0], frame)
        mean, log_std = mean_and_log_std(self.actor(self.encoder(self.view(frames))))
        return squashed_sample(mean, log_std)[0] if explore else mean.tanh(), (frames,)

    def cells(self) -> Iterable[nn.Module]:
        return [self.encoder]


class Sac(PixelLearner):
    """A method overrides `views`, `critic_loss` or `aux_loss`, or its settings' `make_encoder`.

    Attributes:
        aux_optimizer: What descends `aux_loss`. A method that has one sets it with `self.adam`.
        aux_every: Updates from one such step to the next.
    """

    Net: ClassVar[type[Controller]] = Net
    aux_optimizer: torch.optim.Optimizer | None = None
    aux_every = 2

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        shape = self.net.encoder.features, settings.trunk_width, setup.actions.size, settings.width
        self.critic = layers.TwinQ(*shape).apply(layers.orthogonal)
        self.critic_target = frozen_copy(self.critic)
        self.encoder_target = frozen_copy(self.net.encoder)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.1)))
        self.critic_optimizer = self.adam(weights_of(self.net.encoder, self.critic), settings.rate)
        self.actor_optimizer = self.adam(self.net.actor.parameters(), settings.rate)
        self.alpha_optimizer = self.adam([self.log_alpha], settings.alpha_rate, betas=(0.5, 0.999))

    def views(self, obs: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        """Makes the encoder's inputs in training, from two (B, stack, H, W, 3) uint8 tensors."""
        return random_shift(obs, self.settings.shift), random_shift(next_obs, self.settings.shift)

    def q(self, obs: Tensor, action: Tensor) -> Tensor:
        """Returns both values of a view, (2, B)."""
        return self.critic(self.net.encoder(obs), action)

    def h(self, obs: Tensor) -> Tensor:
        """Returns the critic's projection of a view, (B, trunk_width)."""
        return self.critic.trunk(self.net.encoder(obs))

    def critic_loss(self, obs: Tensor, action: Tensor, target_q: Tensor) -> Tensor:
        """Returns Σ_k MSE(Q_k(obs, action), target_q), where `obs` is a view."""
        return twin_mse(self.q(obs, action), target_q)

    def aux_loss(self, batch: Batch, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Returns the loss of `aux_optimizer`, from the update's views or from its whole batch."""
        raise NotImplementedError

    def cells(self) -> Iterable[nn.Module]:
        return [self.net.encoder, self.encoder_target]

    def phase(self) -> int:
        return self.counters.updates % math.lcm(ACTOR_EVERY, self.aux_every)

    def learn(self, batch: Batch, phase: int) -> Metrics:
        cfg = self.settings
        alpha = self.log_alpha.detach().exp()
        obs, action, reward, discount, next_obs = n_step_transition(batch, cfg.stack, cfg.discount)
        obs, next_obs = self.views(obs, next_obs)
        with torch.no_grad():
            next_action, log_prob = self.net.sample(self.net.encoder(next_obs))
            next_q = self.critic_target(self.encoder_target(next_obs), next_action).amin(0)
            target_q = reward + discount * (next_q - alpha * log_prob)
        critic_loss = self.critic_loss(obs, action, target_q)
        self.descend(self.critic_optimizer, critic_loss)
        metrics = {"critic_loss": critic_loss.detach(), "target": target_q.mean(), "alpha": alpha}
        if phase % ACTOR_EVERY == 0:
            metrics |= self.update_actor_and_alpha(obs, alpha)
            soft_update(self.critic_target.heads, self.critic.heads, cfg.tau)
            soft_update(self.critic_target.trunk, self.critic.trunk, cfg.encoder_tau)
            soft_update(self.encoder_target, self.net.encoder, cfg.encoder_tau)
        if self.aux_optimizer and phase % self.aux_every == 0:
            metrics |= self.update_aux(batch, obs, action, next_obs)
        return metrics

    def update_aux(self, batch: Batch, obs: Tensor, action: Tensor, next_obs: Tensor) -> Metrics:
        """Descends `aux_loss`. A method with targets of its own moves them after this."""
        assert self.aux_optimizer
        loss = self.aux_loss(batch, obs, action, next_obs)
        self.descend(self.aux_optimizer, loss)
        return {"aux_loss": loss.detach()}

    def update_actor_and_alpha(self, obs: Tensor, alpha: Tensor) -> Metrics:
        with torch.no_grad():  # the actor does not train the encoder
            features = self.net.encoder(obs)
        action, log_prob = self.net.sample(features)
        loss = (alpha * log_prob - self.critic(features, action).amin(0)).mean()
        self.descend(self.actor_optimizer, loss)
        entropy = -log_prob.detach().mean()
        target_entropy = -self.net.actions.size
        self.descend(self.alpha_optimizer, self.log_alpha.exp() * (entropy - target_entropy))
        return {"actor_loss": loss.detach(), "entropy": entropy}
