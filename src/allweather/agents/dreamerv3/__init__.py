"""DreamerV3 (Hafner et al. 2025): a world model, and an actor-critic that learns inside it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from annotated_types import Ge, Interval
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.base import Batch, Metrics, PresetFrames
from allweather.agents.blocks.aids import MomentEncoder
from allweather.agents.blocks.layers import frozen_copy, soft_update
from allweather.agents.blocks.returns import lambda_returns, percentile_range
from allweather.agents.dreamerv3.layers import BLOCKS, Encoder, Head, LaProp
from allweather.agents.dreamerv3.model import BINS, Net, free_kl, one_hot
from allweather.agents.pixel import WorldModelLearner, pixel_agent
from allweather.agents.samplers import SequenceSampler
from allweather.agents.schedule import DEBUG, Magnitude, ModelSchedule, Sizes
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.core.errors import InputError, check_int
from allweather.media.frames import Size
from allweather.rollout.runner import Columns, Episode

WEIGHTS = {"representation_loss": 0.1, "replay_critic_loss": 0.3}


@dataclass(frozen=True)
class Settings(ModelSchedule):
    """DreamerV3. Its train ratio is updates_per_step × batch_size × length.

    Attributes:
        deter: The size of h, a multiple of 8.
        latents: Categorical variables in z.
        classes: Classes of each.
        channels: Channels of each stage of the encoder. The last is a multiple of 8.
        strided: Stages are 4×4 convolutions of stride 2, which cost far less than the published
            5×5 ones with pooling.
        first_grey: The level in (0, 1) that the decoder starts by drawing.
        layers: Hidden layers of the actor and of the critic.
        rate: The learning rate.
        actor_share: The actor's learning rate, as a share of that.
        rate_warmup: Updates over which they rise from 0.
        free_nats: The KL of a step that costs nothing.
    """

    env_steps: Count | None = 1_100_000
    batch_size: Count | None = 16
    replay_rows: Count | None = 5_000_000
    updates_per_step: Magnitude = 0.5
    length: Annotated[int, Ge(2)] = 64
    deter: Count = 2048
    latents: Count = 32
    classes: Count = 16
    width: Count = 256
    channels: Sizes = (32, 48, 64, 64)
    strided: bool = False
    first_grey: Annotated[float, Interval(ge=0.01, le=0.99)] = 0.5
    layers: Count = 3
    horizon: Count = 15
    rate: Share = 4e-5
    actor_share: Magnitude = 1.0
    rate_warmup: Natural = 1000
    discount: Share = 1 - 1 / 333
    entropy_weight: Magnitude = 3e-4
    free_nats: Magnitude = 1.0

    precision = "bfloat16"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.replay_rows is not None:
            check_int("replay_rows", self.replay_rows, 2 * self.length + 2)
        if self.deter % BLOCKS or self.channels[-1] % BLOCKS:
            raise InputError(
                f"deter and the last of channels must be multiples of {BLOCKS}; got {self.deter} "
                f"and {self.channels[-1]}."
            )

    @property
    def min_side(self) -> int:
        return 2 ** len(self.channels) + 1

    def make_encoder(self, size: Size) -> Encoder | MomentEncoder:
        """Builds the published encoder, or the aid."""
        return MomentEncoder(size, self.moments) if self.moments else Encoder(self, size)

    def published(self, setup: Setup) -> dict[str, Any]:
        return {"batch_size": 16, "warmup_steps": (self.batch_size or 16) * self.length}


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
        soft_update(self.slow_critic, self.critic, tau=0.02)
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

        self.percentiles.lerp_(torch.stack(percentile_range(returns)), weight=0.01)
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


def _sized(depth: int, deter: int) -> Settings:
    channels = tuple(depth * factor for factor in (2, 3, 4, 4))
    return Settings(deter=deter, classes=depth, width=16 * depth, channels=channels)


DEPTHS = {"1m": 4, "12m": 16, "25m": 24, "50m": 32, "100m": 48, "200m": 64, "400m": 96}
FRAMES = {"aco-moe": PresetFrames(84), "robodesk": PresetFrames(96)}
PRESETS = {
    "default": Settings(),
    **{name: _sized(depth, 128 * depth) for name, depth in DEPTHS.items()},
    "aco-moe": replace(_sized(32, 1024), env_steps=1_000_000),
    "robodesk": Settings(env_steps=1_000_000, eval_every=5000),
    "small": Settings(
        env_steps=120_000,
        envs=16,
        least_repeat=2,
        warmup_steps=6000,
        model_only_updates=1200,
        updates_per_step=0.1,
        length=8,
        deter=128,
        classes=8,
        width=128,
        moments=1,
        channels=(8, 8),
        strided=True,
        first_grey=0.12,
        layers=2,
        horizon=6,
        rate=1.5e-3,
        actor_share=0.3,
        rate_warmup=50,
        discount=0.85,
        entropy_weight=3e-3,
        reward_weight=10.0,
    ),
    "debug": Settings(
        **DEBUG,
        length=6,
        deter=16,
        latents=4,
        classes=4,
        width=16,
        channels=(4, 4, 8),
        layers=1,
        horizon=3,
        rate_warmup=2,
    ),
}
DREAMERV3 = pixel_agent(DreamerV3, PRESETS, FRAMES)
