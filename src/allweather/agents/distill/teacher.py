"""The teacher: soft actor-critic (Haarnoja et al. 2018) on the simulator's true state.

It departs from the paper in using n-step targets, LayerNorm, and an actor step for every second
critic step, all of which save CPU time. Its actor climbs the mean of the two critics, not their
minimum, and learns on a slightly noisy state, so that it does not lean on detail that a student
cannot see in pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from allweather.agents.base import Batch, Learner, Metrics
from allweather.agents.blocks import n_step_return
from allweather.agents.blocks.distributions import squashed_sample
from allweather.agents.blocks.layers import Output, frozen_copy, soft_update
from allweather.agents.blocks.twohot import symlog
from allweather.agents.distill.settings import Settings
from allweather.agents.setup import Setup
from allweather.compute.devices import autocast
from allweather.compute.weights import Weights
from allweather.rollout.policy import Policy, Rngs
from allweather.rollout.runner import Info


def mlp(inputs: int, width: int, outputs: int, last: type[nn.Linear] = nn.Linear) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LayerNorm(width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        last(width, outputs),
    )


def mirror(states: Tensor, parts: Sequence[int]) -> Tensor:
    """Negates the numbered parts in every second of (B, T, D) sequences of states."""
    mirrored = states.clone()
    mirrored[::2, :, list(parts)] *= -1
    return mirrored


class Standardise(nn.Module):
    """Scales states by the running mean and deviation of those that `update` was given."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("deviation", torch.ones(size))

    def update(self, states: Tensor, tau: float) -> None:
        self.mean.lerp_(states.mean(0), tau)
        self.deviation.lerp_(states.std(0) + 0.01, tau)

    def forward(self, state: Tensor) -> Tensor:
        return (state - self.mean) / self.deviation


class Actor(nn.Module):
    """A Gaussian squashed by tanh. It does not see the parts of the state numbered in `blind`."""

    visible: Tensor

    def __init__(
        self,
        state_size: int,
        action_size: int,
        width: int,
        standardise: bool = False,
        blind: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.shape: dict[str, Any] = {"state_size": state_size, "action_size": action_size}
        self.shape |= {"width": width, "standardise": standardise, "blind": list(blind)}
        visible = torch.tensor([float(part not in blind) for part in range(state_size)])
        self.register_buffer("visible", visible, persistent=False)
        self.scale = Standardise(state_size) if standardise else nn.Identity()
        self.net = mlp(state_size, width, 2 * action_size)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and the log deviation before the tanh, (B, A) each."""
        mean, raw = self.net(self.visible * self.scale(state)).float().chunk(2, dim=-1)
        return mean, -5 + 6 * torch.sigmoid(raw + 1)

    def mode(self, state: Tensor) -> Tensor:
        """Returns the likeliest actions, (B, A)."""
        return self(state)[0].tanh()

    @staticmethod
    def features(state: Tensor) -> Tensor:
        """What a student predicts of the state. Symlog brings velocities to the scale of angles."""
        return symlog(state)

    def sample(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns actions, (B, A), and their log densities, (B,)."""
        return squashed_sample(*self(state))


class Critic(nn.Module):
    """Two Q networks."""

    def __init__(self, state_size: int, action_size: int, width: int) -> None:
        super().__init__()
        nets = [mlp(state_size + action_size, width, 1, Output) for _ in range(2)]
        self.trunks = nn.ModuleList(net[:-1] for net in nets)
        self.heads = nn.ModuleList(net[-1] for net in nets)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Returns both values, (2, B)."""
        x = torch.cat([state, action], dim=-1)
        nets = zip(self.trunks, self.heads, strict=True)
        return torch.stack([head(trunk(x))[:, 0] for trunk, head in nets])


@dataclass(eq=False)
class TeacherPolicy(Policy):
    """Acts from (B, D) states: by the actor's mode, or by a sample if `explore`."""

    actor: Actor
    explore: bool = False

    @torch.no_grad()
    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        states = torch.as_tensor(obs, device=self.actor.visible.device)
        mean, log_std = (t.cpu().numpy() for t in self.actor(states))
        if self.explore:
            mean += np.exp(log_std) * [stream.standard_normal(mean.shape[1]) for stream in rng]
        return np.tanh(mean), None


class Teacher(Learner):
    def __init__(self, settings: Settings, setup: Setup, state_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.setup = setup
        self.window = (0, settings.teacher_n_step)
        self.actor = Actor(
            state_size,
            setup.actions.size,
            settings.teacher_width,
            settings.teacher_standardise,
            settings.teacher_blind,
        )
        self.critic = Critic(state_size, setup.actions.size, settings.teacher_width)
        self.critic_target = frozen_copy(self.critic)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.1)))
        self.to(setup.device)
        self.optimizers = [
            torch.optim.Adam(parameters, settings.teacher_rate, fused=True)
            for parameters in (self.critic.parameters(), [*self.actor.parameters(), self.log_alpha])
        ]
        self.updates = 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.updates)

    def set_extra_state(self, state: Tensor) -> None:
        self.updates = int(state)

    def explorer(self, progress: float, episodes: int) -> Policy:
        if until := self.settings.teacher_sees_until:
            sight = min(max(2 * (1 - progress / until), 0), 1)
            self.actor.visible[list(self.settings.teacher_blind)] = sight
        return TeacherPolicy(self.actor, explore=True)

    def policy(self) -> Policy:
        return TeacherPolicy(self.actor)

    def record(self, obs: np.ndarray, info: Info) -> dict[str, Any]:
        return {"states": obs}

    def update(self, batch: Batch, progress: float) -> Metrics:
        # The learning rate falls over the last half, so that the final actor is a settled one.
        lr = self.settings.teacher_rate * min(1, 2.1 - 2 * progress)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = lr
        if parts := self.settings.teacher_mirror:
            batch = {**batch, "states": mirror(batch["states"], parts)}
        if isinstance(self.actor.scale, Standardise):
            tau = max(1 / (1 + self.updates), 0.001)
            self.actor.scale.update(batch["states"][:, 0], tau)
        if weights := self.settings.teacher_bonus:
            bonus = batch["states"][..., : len(weights)] @ batch["states"].new_tensor(weights)
            batch = {**batch, "rewards": batch["rewards"] + (1 - progress) * bonus}
        metrics = self._update_critic(batch)
        self.updates += 1
        if self.updates % 2 == 0:
            metrics |= self._update_actor(batch["states"][:, 0])
            soft_update(self.critic_target, self.critic, tau=0.02)
        return metrics

    def _update_critic(self, batch: Batch) -> Metrics:
        state = batch["states"][:, 0]
        action = batch["actions"][:, 1]
        next_state = batch["states"][:, -1]
        rewards, valid, terminated = (batch[k][:, 1:] for k in ("rewards", "valid", "terminated"))
        reward, discount = n_step_return(rewards, valid, terminated, self.settings.teacher_discount)
        with autocast(self.setup.device):
            with torch.no_grad():
                next_action, log_prob = self.actor.sample(next_state)
                values = self.critic_target(self.actor.scale(next_state), next_action)
                value = values.amin(0) if self.settings.teacher_pessimistic else values.mean(0)
                value -= self.log_alpha.exp() * log_prob
            q = self.critic(self.actor.scale(state), action)
        loss = (q - (reward + discount * value)).square().mean()
        self.descend(self.optimizers[0], loss)
        return {"critic_loss": loss.detach(), "value": value.mean()}

    def _update_actor(self, state: Tensor) -> Metrics:
        noisy = state + self.settings.teacher_state_noise * state.std(0) * torch.randn_like(state)
        alpha = self.log_alpha.detach().exp()
        with autocast(self.setup.device):
            action, log_prob = self.actor.sample(noisy)
            value = self.critic(self.actor.scale(state), action).mean(0)
            actor_loss = (alpha * log_prob - value).mean()
        entropy = -log_prob.detach().mean()
        target_entropy = -self.setup.actions.size / 2
        alpha_loss = self.log_alpha * (entropy - target_entropy)
        self.descend(self.optimizers[1], actor_loss + alpha_loss)
        return {"entropy": entropy, "alpha": alpha}

    def export(self) -> Weights:
        spec = self.setup.spec
        config = {"task": spec.task, "action_repeat": spec.action_repeat, "actor": self.actor.shape}
        return Weights("teacher", self.actor.state_dict(), config)
