"""SVEA (Hansen et al. 2021): soft actor-critic whose critic also learns on strong augmentations."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks import layers
from allweather.agents.blocks.layers import follow, frozen_copy, orthogonal, squashed_sample
from allweather.agents.blocks.pixels import (
    ConvStack,
    StackSettings,
    overlay,
    random_conv,
    to_channels,
)
from allweather.agents.blocks.returns import transition
from allweather.agents.controller import Controller, State, push
from allweather.agents.pixel import PixelLearner, pixel_agent
from allweather.agents.schedule import DEBUG, Sizes
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.corruptions.generator import GeneratedClips
from allweather.envs.task import Task
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

FIRST_ALPHA = 0.1


@dataclass(frozen=True)
class Settings(StackSettings):
    """SVEA.

    Attributes:
        augmentation: The strong one: a random convolution, or an overlaid picture.
        overlays: How many pictures there are to overlay. They are generated training backgrounds.
        trunk_width: Features that the actor and the critic make of the encoder's.
        width: Units in their hidden layers.
        rate: The learning rate.
        alpha_rate: That of the entropy's weight.
        discount: For each agent step.
        target_rate: How far the target's Q heads follow, in every second update.
        encoder_target_rate: Likewise, its convolutions and its trunk.
    """

    env_steps: Count | None = None
    batch_size: Count | None = 128
    replay_rows: Count | None = 500_000
    first_updates: Natural | None = None
    kernels: Sizes = (3,) * 11
    strides: Sizes = (2,) + (1,) * 10
    augmentation: Literal["conv", "overlay"] = "conv"
    overlays: Count = 512
    trunk_width: Count = 100
    width: Count = 1024
    rate: Share = 1e-3
    alpha_rate: Share = 1e-4
    discount: Share = 0.99
    target_rate: Share = 0.01
    encoder_target_rate: Share = 0.05

    side = 84

    def repeat(self, task: Task) -> int | None:
        if task.family != "dm_control":
            return task.action_repeat
        return 8 if task.name.startswith("cartpole-") else 2 if task.name == "finger-spin" else 4

    def published(self, setup: Setup) -> dict[str, Any]:
        return {"env_steps": 500_000 * (setup.spec.action_repeat or 1)}


def delta_orthogonal(module: nn.Module) -> None:
    """For `apply`: a convolution starts as an orthogonal map of each kernel's centre."""
    orthogonal(module)
    if isinstance(module, nn.Conv2d):
        weight, middle = module.weight.detach().zero_(), module.kernel_size[0] // 2
        centre = nn.init.orthogonal_(torch.empty(weight.shape[:2]), math.sqrt(2))
        weight[:, :, middle, middle] = centre


class Net(Controller):
    """The encoder and the actor."""

    def __init__(self, settings: Settings, size: Size, actions: Actions) -> None:
        super().__init__(settings, size, actions)
        self.stack = settings.stack
        self.encoder = ConvStack(settings, size, last_relu=False)
        self.actor = nn.Sequential(
            layers.trunk(self.encoder.features, settings.trunk_width),
            layers.relu_mlp(settings.trunk_width, settings.width, 2 * actions.size),
        )
        self.apply(delta_orthogonal)

    def gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and the log deviation, in [−10, 2], before the tanh."""
        mean, raw = self.actor(features).chunk(2, dim=-1)
        return mean, -10 + 6 * (raw.tanh() + 1)

    def act(self, frame: Tensor, state: State, explore: bool) -> tuple[Tensor, State]:
        frames = push(state[0], frame)
        mean, log_std = self.gaussian(self.encoder(to_channels(frames)))
        return squashed_sample(mean, log_std)[0] if explore else mean.tanh(), (frames,)

    def cells(self) -> Iterable[nn.Module]:
        return [self.encoder]


class Svea(PixelLearner):
    Net = Net
    pictures: Tensor

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        net = self.net
        shape = net.encoder.features, settings.trunk_width, setup.actions.size, settings.width
        self.critic = layers.TwinQ(*shape).apply(orthogonal)
        self.target, self.target_encoder = frozen_copy(self.critic), frozen_copy(net.encoder)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(FIRST_ALPHA)))
        critic_parameters = [*net.encoder.parameters(), *self.critic.parameters()]
        self.critic_adam = self.adam(critic_parameters, settings.rate)
        self.actor_adam = self.adam(net.actor.parameters(), settings.rate)
        self.alpha_adam = self.adam([self.log_alpha], settings.alpha_rate, betas=(0.5, 0.999))
        if settings.augmentation == "overlay":
            clips = GeneratedClips("train")
            stills = np.stack([clips.open(n, net.size)(0) for n in range(settings.overlays)])
            self.register_buffer("pictures", torch.from_numpy(stills), persistent=False)

    def cells(self) -> Iterable[nn.Module]:
        return [self.net.encoder, self.target_encoder]

    def phase(self) -> int:
        """The actor and the targets move in every second update."""
        return self.counters.updates % 2

    def strong(self, x: Tensor) -> Tensor:
        return random_conv(x) if self.settings.augmentation == "conv" else overlay(x, self.pictures)

    def learn(self, batch: Batch, phase: int) -> Metrics:
        net, settings, alpha = self.net, self.settings, self.log_alpha.detach().exp()
        step = transition(batch, settings.stack, settings.discount)
        x, later = (to_channels(frames, settings.shift) for frames in (step.frames, step.later))
        with torch.no_grad():
            action, log_prob = squashed_sample(*net.gaussian(net.encoder(later)))
            value = self.target(self.target_encoder(later), action).amin(0) - alpha * log_prob
            y = step.reward + step.discount * value
        both = torch.cat([x, self.strong(x)]).contiguous(memory_format=torch.channels_last)
        q = self.critic(net.encoder(both), step.action.repeat(2, 1))
        critic_loss = (q - y.repeat(2)).square().mean(1).sum()
        self.descend(self.critic_adam, critic_loss)
        metrics = {"critic_loss": critic_loss.detach(), "target": y.mean(), "alpha": alpha}
        if phase:
            return metrics

        with torch.no_grad():
            features = net.encoder(x)
        action, log_prob = squashed_sample(*net.gaussian(features))
        actor_loss = (alpha * log_prob - self.critic(features, action).amin(0)).mean()
        self.descend(self.actor_adam, actor_loss)
        entropy = -log_prob.detach().mean()
        self.descend(self.alpha_adam, self.log_alpha.exp() * (entropy + net.actions.size))
        follow(self.target.heads, self.critic.heads, settings.target_rate)
        follow(self.target.trunk, self.critic.trunk, settings.encoder_target_rate)
        follow(self.target_encoder, net.encoder, settings.encoder_target_rate)
        return metrics | {"actor_loss": actor_loss.detach(), "entropy": entropy}


PRESETS = {
    "default": Settings(),
    "small": Settings(
        env_steps=14_000,
        envs=4,
        batch_size=32,
        warmup_steps=2000,
        first_updates=0,
        updates_per_step=0.5,
        eval_every=2000,
        stack=2,
        shift=2,
        centre=True,
        channels=16,
        kernels=(4, 3, 3),
        strides=(2, 2, 1),
        augmentation="overlay",  # a random convolution hides the colours that tell objects apart
        trunk_width=50,
        width=128,
        alpha_rate=1e-3,
        discount=0.9,
        target_rate=0.04,
        encoder_target_rate=0.1,
    ),
    "debug": Settings(
        **DEBUG, channels=4, kernels=(4, 3), strides=(4, 2), overlays=4, trunk_width=8, width=16
    ),
}
SVEA = pixel_agent(Svea, PRESETS)
