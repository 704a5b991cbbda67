"""TD-MPC2's world model, which has no decoder, and acting by planning in it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.blocks.augmentations import random_shift
from allweather.agents.blocks.distributions import gaussian_sample, mean_and_log_std
from allweather.agents.blocks.layers import Mlp
from allweather.agents.blocks.twohot import TwoHot
from allweather.agents.controller import Controller, State, push_frame
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

BINS = 101
GROUP = 8
INIT_STD = 0.02
TEMPERATURE = 0.5
MAX_STD = 2.0


def simnorm(x: Tensor) -> Tensor:
    """A softmax within each group of 8."""
    return x.float().unflatten(-1, (-1, GROUP)).softmax(-1).flatten(-2)


def normed_layer(inputs: int, width: int) -> list[nn.Module]:
    return [nn.Linear(inputs, width), nn.LayerNorm(width), nn.Mish()]


class Critics(nn.Module):
    """An ensemble of Q networks with two `normed_layer`s, computed together."""

    def __init__(self, count: int, inputs: int, width: int) -> None:
        super().__init__()
        shapes = (inputs, width), (width, width), (width, BINS)
        weights = [nn.init.trunc_normal_(torch.empty(count, *s), std=INIT_STD) for s in shapes]
        weights[-1].zero_()
        self.count = count
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(torch.zeros(count, 1, s[1]) for s in shapes)
        self.gains = nn.ParameterList(torch.ones(count, 1, width) for _ in range(2))
        self.shifts = nn.ParameterList(torch.zeros(count, 1, width) for _ in range(2))

    def forward(
        self, z: Tensor, action: Tensor, members: Tensor | None = None, dropout: bool = False
    ) -> Tensor:
        """Returns the logits of all members or of some, (members, ..., bins)."""

        def of(parameter: Tensor) -> Tensor:
            return parameter if members is None else parameter.index_select(0, members)

        x = torch.cat([z, action], dim=-1).flatten(0, -2)
        x = x.expand(self.count if members is None else len(members), -1, -1)
        for i in range(2):
            x = torch.baddbmm(of(self.biases[i]), x, of(self.weights[i]))
            x = F.layer_norm(F.dropout(x, p=0.01, training=dropout and i == 0), x.shape[-1:])
            x = F.mish(torch.addcmul(of(self.shifts[i]), x, of(self.gains[i])))
        # Plans are ranked by differences in value that bfloat16 would round away.
        with torch.autocast(x.device.type, enabled=False):
            logits = torch.baddbmm(of(self.biases[2]), x.float(), of(self.weights[2]))
        return logits.unflatten(1, z.shape[:-1])


def mppi(
    score: Callable[[Tensor], Tensor], mean: Tensor, proposals: Tensor, settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Plans by refitting a Gaussian, from a (B, horizon, A) `mean`, to the best of its samples.

    `score` maps (B, N, horizon, A) sequences to (B, N) returns, and `proposals` are among them in
    every iteration. Returns the first action of one elite, and the last mean and deviation.
    """
    std = torch.full_like(mean, MAX_STD)
    member = torch.arange(len(mean), device=mean.device)
    shape = len(mean), settings.samples - proposals.shape[1], *mean.shape[1:]
    for _ in range(settings.iterations):
        drawn = mean[:, None] + std[:, None] * torch.randn(shape, device=mean.device)
        candidates = torch.cat([proposals, drawn.clamp(-1, 1)], dim=1)
        returns, best = score(candidates).nan_to_num(0).topk(settings.elites, dim=1)
        elite = candidates[member[:, None], best]
        weight = (TEMPERATURE * returns).softmax(1)
        mean = (weight[..., None, None] * elite).sum(1)
        variance = (weight[..., None, None] * (elite - mean[:, None]).square()).sum(1)
        std = variance.sqrt().clamp(min=0.05, max=MAX_STD)
    chosen = (weight / torch.empty_like(weight).exponential_()).argmax(1)
    return elite[member, chosen, 0], mean, std


class Net(Controller):
    """The encoder, the dynamics, the reward, the critics and the policy."""

    def __init__(self, settings: Any, size: Size, actions: Actions) -> None:
        super().__init__(settings, size, actions)
        self.stack = settings.stack
        latent = settings.latent
        width = settings.width
        both = latent + actions.size
        self.convs = settings.make_encoder(size)
        # At the published 64 px the convolutions give z as it is.
        self.projection: nn.Module = nn.Identity()
        if self.convs.features != latent:
            linear = nn.Linear(self.convs.features, latent)
            self.projection = nn.Sequential(linear, nn.LayerNorm(latent))
        self.dynamics = Mlp(both, width, 2, latent, normed_layer, output=nn.Linear)
        self.dynamics.layers.append(nn.LayerNorm(latent))
        self.reward = Mlp(both, width, 2, BINS, normed_layer)
        self.termination = Mlp(latent, width, 2, 1, normed_layer) if settings.termination else None
        self.policy = Mlp(latent, width, 2, 2 * actions.size, normed_layer)
        self.critics = Critics(settings.critics, both, width)
        self.twohot = TwoHot(BINS, 10, raw=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=INIT_STD)
                nn.init.zeros_(module.bias)
        nn.init.zeros_(self.reward.layers[-1].get_parameter("weight"))

    def encode(self, frames: Tensor) -> Tensor:
        """Maps (B, stack, H, W, 3) frames to z. They are shifted at random, in acting too."""
        x = random_shift(frames, self.settings.shift) - 0.5
        return simnorm(self.projection(self.convs(x)))

    def beliefs(self, frames: Tensor, actions: Tensor) -> dict[str, Tensor]:
        padded = torch.cat([frames[:, :1]] * (self.stack - 1) + [frames], dim=1)
        stacks = padded.unfold(1, self.stack, 1).movedim(-1, 2)
        return {"state": self.encode(stacks.flatten(0, 1)).unflatten(0, frames.shape[:2])}

    def next(self, z: Tensor, action: Tensor) -> Tensor:
        return simnorm(self.dynamics(z, action))

    def sample(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the policy's actions, and their log densities before the tanh."""
        u, log_prob = gaussian_sample(*mean_and_log_std(self.policy(z)))
        return u.tanh(), log_prob

    def two_values(
        self, critics: Critics, z: Tensor, action: Tensor, dropout: bool = False
    ) -> Tensor:
        """Returns the values of two random members, (2, ...)."""
        members = torch.rand(critics.count, device=z.device).topk(2).indices
        return self.twohot.mean(critics(z, action, members, dropout))

    def score(self, z: Tensor, actions: Tensor) -> Tensor:
        """Returns the (B, N) returns of (B, N, horizon, A) sequences from (B, D) latents."""
        z = z[:, None].expand(-1, actions.shape[1], -1)
        total = torch.zeros_like(z[..., 0])
        weight = torch.ones_like(z[..., 0])
        for action in actions.unbind(2):
            total = total + weight * self.twohot.mean(self.reward(z, action))
            z = self.next(z, action)
            weight = weight * self.settings.discount
            if self.termination:
                weight = weight * (self.termination(z)[..., 0] <= 0)
        return total + weight * self.two_values(self.critics, z, self.sample(z)[0]).mean(0)

    def initial_state(self, frame: Tensor) -> State:
        shape = len(frame), self.settings.horizon, self.actions.size
        return *super().initial_state(frame), torch.zeros(shape, device=frame.device)

    def act(self, frame: Tensor, state: State, explore: bool) -> tuple[Tensor, State]:
        settings = self.settings
        frames = push_frame(state[0], frame)
        z = self.encode(frames)
        imagined = z[:, None].expand(-1, settings.policy_samples, -1)
        proposals = [self.sample(imagined)[0]]
        for _ in range(settings.horizon - 1):
            imagined = self.next(imagined, proposals[-1])
            proposals.append(self.sample(imagined)[0])
        score = functools.partial(self.score, z)
        warm_start = F.pad(state[1][:, 1:], (0, 0, 0, 1))
        action, mean, std = mppi(score, warm_start, torch.stack(proposals, dim=2), settings)
        if explore:
            action = action + std[:, 0] * torch.randn_like(action)
        return action.clamp(-1, 1), (frames, mean)

    def cells(self) -> Iterable[nn.Module]:
        return [self.convs, self.dynamics, self.reward, self.policy, self.critics]
