"""DrQ-v2 (Yarats et al. 2022): DDPG with n-step targets, twin critics and random shifts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks.layers import TwinQ, follow, frozen_copy, orthogonal, relu_mlp, trunk
from allweather.agents.blocks.pixels import ConvStack, StackSettings, to_channels
from allweather.agents.blocks.returns import transition
from allweather.agents.controller import Controller, State, push
from allweather.agents.pixel import PixelLearner, pixel_agent
from allweather.agents.schedule import DEBUG, Magnitude
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

NOISE_CLIP = 0.3
_EASY = (
    "ball-in-cup-catch cartpole-balance cartpole-balance-sparse cartpole-swingup finger-spin "
    "hopper-stand pendulum-swingup walker-stand walker-walk"
)


@dataclass(frozen=True)
class Settings(StackSettings):
    """DrQ-v2. None means the published value for the task.

    Attributes:
        trunk_width: Features that the actor and the critic make of the encoder's.
        width: Units in their hidden layers.
        rate: The learning rate.
        discount: For each agent step.
        n_step: Rewards in a target.
        target_rate: How far the target critic follows in each update.
        first_noise: The deviation of the action noise at the start.
        last_noise: Its deviation from noise_steps on.
        noise_steps: Agent steps over which it falls.
    """

    env_steps: Count | None = None
    batch_size: Count | None = None
    replay_rows: Count | None = None
    warmup_steps: Natural | None = 2000
    updates_per_step: Magnitude = 0.5
    trunk_width: Count | None = None
    width: Count = 1024
    rate: Share | None = None
    discount: Share = 0.99
    n_step: Count | None = None
    target_rate: Share = 0.01
    first_noise: Magnitude = 1.0
    last_noise: Magnitude = 0.1
    noise_steps: Count | None = None

    side = 84

    def published(self, setup: Setup) -> dict[str, Any]:
        task = setup.spec.task or ""
        walker, humanoid = task.startswith("walker-"), task.startswith("humanoid-")
        easy = task in _EASY.split()
        return {
            "env_steps": 30_100_000 if humanoid else 1_100_000 if easy else 3_100_000,
            "noise_steps": 2_000_000 if humanoid else 100_000 if easy else 500_000,
            "batch_size": 512 if walker else 256,
            "n_step": 1 if walker else 3,
            "replay_rows": 100_000 if task == "quadruped-run" else 1_000_000,
            "rate": 8e-5 if humanoid else 1e-4,
            "trunk_width": 100 if humanoid else 50,
        }


class Net(Controller):
    """The encoder and the actor."""

    def __init__(self, settings: Any, size: Size, actions: Actions) -> None:
        super().__init__(settings, size, actions)
        self.stack = settings.stack
        self.encoder = ConvStack(settings, size, last_relu=True)
        self.actor = nn.Sequential(
            trunk(self.encoder.features, settings.trunk_width),
            relu_mlp(settings.trunk_width, settings.width, actions.size),
            nn.Tanh(),
        )
        self.apply(orthogonal)

    def encode(self, frames: Tensor, shift: int = 0) -> Tensor:
        return self.encoder(to_channels(frames, shift) - 0.5)

    def noise(self) -> Tensor:
        """σ, which falls linearly with the agent steps."""
        first, last = self.settings.first_noise, self.settings.last_noise
        return first + (last - first) * (self.agent_steps / self.settings.noise_steps).clamp(max=1)

    def sample(self, features: Tensor, clip: float | None = NOISE_CLIP) -> Tensor:
        """Returns noisy actions. Their gradient passes straight through the bounds."""
        mean = self.actor(features)
        noise = self.noise() * torch.randn_like(mean)
        action = mean + (noise.clamp(-clip, clip) if clip else noise)
        return action + (action.clamp(-1 + 1e-6, 1 - 1e-6) - action).detach()

    def act(self, frame: Tensor, state: State, explore: bool) -> tuple[Tensor, State]:
        frames = push(state[0], frame)
        features = self.encode(frames)
        return self.sample(features, clip=None) if explore else self.actor(features), (frames,)

    def cells(self) -> Iterable[nn.Module]:
        return [self.encoder]


class DrQV2(PixelLearner):
    Net = Net

    def __init__(self, settings: Any, setup: Setup) -> None:
        super().__init__(settings, setup)
        net, self.window = self.net, (settings.stack - 1, settings.n_step)
        shape = net.encoder.features, settings.trunk_width, setup.actions.size, settings.width
        self.critic = TwinQ(*shape).apply(orthogonal)
        self.target = frozen_copy(self.critic)
        critic_parameters = [*net.encoder.parameters(), *self.critic.parameters()]
        self.critic_adam = self.adam(critic_parameters, settings.rate)
        self.actor_adam = self.adam(net.actor.parameters(), settings.rate)

    def learn(self, batch: Batch, phase: int) -> Metrics:
        net, settings = self.net, self.settings
        step = transition(batch, settings.stack, settings.discount)
        features = net.encode(step.frames, settings.shift)
        with torch.no_grad():
            later = net.encode(step.later, settings.shift)
            y = step.reward + step.discount * self.target(later, net.sample(later)).amin(0)
        critic_loss = (self.critic(features, step.action) - y).square().mean(1).sum()
        self.descend(self.critic_adam, critic_loss)

        features = features.detach()
        actor_loss = -self.critic(features, net.sample(features)).amin(0).mean()
        self.descend(self.actor_adam, actor_loss)
        follow(self.target, self.critic, settings.target_rate)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "target": y.mean(),
            "noise": net.noise(),
        }


PRESETS = {
    "default": Settings(),
    "small": Settings(
        env_steps=12_000,
        envs=4,
        batch_size=64,
        warmup_steps=1000,
        eval_every=2000,
        shift=2,
        centre=True,
        channels=16,
        kernels=(4, 3, 3),
        strides=(2, 2, 1),
        width=128,
        rate=1e-3,
        discount=0.9,
        n_step=3,
        target_rate=0.02,
        last_noise=0.2,
        noise_steps=8000,
    ),
    "debug": Settings(**DEBUG, channels=4, kernels=(4, 3), strides=(4, 2), trunk_width=8, width=16),
}
DRQV2 = pixel_agent(DrQV2, PRESETS)
