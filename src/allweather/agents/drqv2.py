"""DrQ-v2 (Yarats et al. 2022): DDPG with n-step targets, twin critics and random shifts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks import layers, n_step_transition, random_shift, to_channels
from allweather.agents.blocks.layers import frozen_copy, soft_update
from allweather.agents.controller import Controller, State, push_frame
from allweather.agents.pixel import PixelLearner, pixel_agent
from allweather.agents.schedule import STACK_DEBUG, STACK_SMALL, Magnitude, StackSchedule
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

# The paper's settings. A task has those of the medium tier, but for its entry in `TASKS`.
MEDIUM: dict[str, Any] = {
    "env_steps": 3_100_000,
    "noise_steps": 500_000,
    "batch_size": 256,
    "n_step": 3,
    "replay_rows": 1_000_000,
    "rate": 1e-4,
    "trunk_width": 50,
}
EASY = {"env_steps": 1_100_000, "noise_steps": 100_000}
HARD = {"env_steps": 30_100_000, "noise_steps": 2_000_000, "rate": 8e-5, "trunk_width": 100}
WALKER = {"batch_size": 512, "n_step": 1}
TASKS: dict[str, Mapping[str, Any]] = {
    **dict.fromkeys(["cartpole-balance", "cartpole-balance-sparse", "cartpole-swingup"], EASY),
    **dict.fromkeys(["ball-in-cup-catch", "finger-spin", "hopper-stand", "pendulum-swingup"], EASY),
    **dict.fromkeys(["walker-stand", "walker-walk"], EASY | WALKER),
    "walker-run": WALKER,
    "quadruped-run": {"replay_rows": 100_000},
    **{f"humanoid-{goal}": HARD for goal in ("stand", "walk", "run", "run-pure-state")},
    **{f"humanoid-cmu-{goal}": HARD for goal in ("stand", "walk", "run")},
}


@dataclass(frozen=True)
class Settings(StackSchedule):
    """DrQ-v2. None means the published value for the task.

    Attributes:
        trunk_width: Features that the actor and the critic make of the encoder's.
        n_step: Rewards in a target.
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
    n_step: Count | None = None
    first_noise: Magnitude = 1.0
    last_noise: Magnitude = 0.1
    noise_steps: Count | None = None

    side = 84

    def published(self, setup: Setup) -> dict[str, Any]:
        return {**MEDIUM, **TASKS.get(setup.task.name, {})}


class Net(Controller):
    """The encoder and the actor."""

    def __init__(self, settings: Any, size: Size, actions: Actions) -> None:
        super().__init__(settings, size, actions)
        self.stack = settings.stack
        self.encoder = settings.make_encoder(size, last_relu=True)
        self.actor = nn.Sequential(
            layers.trunk(self.encoder.features, settings.trunk_width),
            layers.Mlp(settings.trunk_width, settings.width, 2, actions.size, layers.relu_layer),
            nn.Tanh(),
        )
        self.apply(layers.orthogonal)

    def encode(self, obs: Tensor) -> Tensor:
        """Maps (B, 3·stack, H, W) in [0, 1] to (B, D)."""
        return self.encoder(obs - 0.5)

    def noise(self) -> Tensor:
        """σ, which falls linearly with the agent steps."""
        cfg = self.settings
        progress = (self.agent_steps / cfg.noise_steps).clamp(max=1)
        return cfg.first_noise + (cfg.last_noise - cfg.first_noise) * progress

    def sample(self, features: Tensor, clip: float | None = 0.3) -> Tensor:
        """Returns noisy actions. Their gradient passes straight through the bounds."""
        mean = self.actor(features)
        noise = self.noise() * torch.randn_like(mean)
        action = mean + (noise.clamp(-clip, clip) if clip else noise)
        return action + (action.clamp(-1 + 1e-6, 1 - 1e-6) - action).detach()

    def act(self, frame: Tensor, state: State, explore: bool) -> tuple[Tensor, State]:
        frames = push_frame(state[0], frame)
        features = self.encode(to_channels(frames))
        return self.sample(features, clip=None) if explore else self.actor(features), (frames,)

    def cells(self) -> Iterable[nn.Module]:
        return [self.encoder]


class DrQV2(PixelLearner):
    """A method with another augmentation overrides `augment`."""

    Net = Net

    def __init__(self, settings: Any, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.window = (settings.stack - 1, settings.n_step)
        shape = self.net.encoder.features, settings.trunk_width, setup.actions.size, settings.width
        self.critic = layers.TwinQ(*shape).apply(layers.orthogonal)
        self.critic_target = frozen_copy(self.critic)
        critic_parameters = [*self.net.encoder.parameters(), *self.critic.parameters()]
        self.critic_optimizer = self.adam(critic_parameters, settings.rate)
        self.actor_optimizer = self.adam(self.net.actor.parameters(), settings.rate)

    def augment(self, obs: Tensor) -> Tensor:
        """Maps (B, stack, H, W, 3) uint8 to (B, 3·stack, H, W) in [0, 1]: first o, then o'."""
        return random_shift(obs, self.settings.shift)

    def learn(self, batch: Batch, phase: int) -> Metrics:
        cfg = self.settings
        obs, action, reward, discount, next_obs = n_step_transition(batch, cfg.stack, cfg.discount)
        features = self.net.encode(self.augment(obs))
        with torch.no_grad():
            next_features = self.net.encode(self.augment(next_obs))
            next_q = self.critic_target(next_features, self.net.sample(next_features)).amin(0)
            target_q = reward + discount * next_q
        metrics = self.update_critic(features, action, target_q)
        metrics |= self.update_actor(features.detach())  # only the critic trains the encoder
        soft_update(self.critic_target, self.critic, cfg.tau)
        return metrics

    def update_critic(self, features: Tensor, action: Tensor, target_q: Tensor) -> Metrics:
        loss = (self.critic(features, action) - target_q).square().mean(1).sum()
        self.descend(self.critic_optimizer, loss)
        return {"critic_loss": loss.detach(), "target": target_q.mean()}

    def update_actor(self, features: Tensor) -> Metrics:
        loss = -self.critic(features, self.net.sample(features)).amin(0).mean()
        self.descend(self.actor_optimizer, loss)
        return {"actor_loss": loss.detach(), "noise": self.net.noise()}


PRESETS = {
    "default": Settings(),
    "small": Settings(
        **STACK_SMALL,
        env_steps=12_000,
        batch_size=64,
        warmup_steps=1000,
        shift=2,
        width=128,
        rate=1e-3,
        n_step=3,
        tau=0.02,
        last_noise=0.2,
        noise_steps=8000,
    ),
    "debug": Settings(**STACK_DEBUG, trunk_width=8),
}
DRQV2 = pixel_agent(DrQV2, PRESETS)
