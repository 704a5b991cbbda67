"""A world model whose latent is in blocks, each a Gaussian recurrent state-space model."""

import abc
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.blocks.distributions import Gaussian, squashed_sample
from allweather.agents.blocks.layers import Mlp, elu_layer
from allweather.agents.controller import Controller, State, WorldModel
from allweather.agents.factored.layers import Decoder, Encoder, glorot
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

MODE_SAMPLES = 100


def to_gaussian(outputs: Tensor) -> Gaussian:
    """Reads a head's (..., 2·S) outputs."""
    mean, raw = outputs.chunk(2, dim=-1)
    return Gaussian(mean, F.softplus(raw) + 0.1)


class Latent(NamedTuple):
    """One block at one or more steps: h, and s with the distribution that it was drawn from."""

    h: Tensor
    s: Tensor
    mean: Tensor
    std: Tensor

    @classmethod
    def sample(cls, h: Tensor, outputs: Tensor) -> "Latent":
        """Samples s from a head's outputs."""
        mean, std = to_gaussian(outputs)
        return cls(h, torch.addcmul(mean, std, torch.randn_like(mean)), mean, std)


Latents = Mapping[str, Latent]


def features(latents: Latents, names: Iterable[str]) -> Tensor:
    """Joins h and s of the named blocks."""
    return torch.cat([part for name in names for part in latents[name][:2]], dim=-1)


def stack_steps(steps: Sequence[Latents]) -> Latents:
    """Turns steps of (B, ...) into (B, T, ...)."""
    columns = {name: zip(*(step[name] for step in steps), strict=True) for name in steps[0]}
    return {name: Latent(*(torch.stack(c, dim=1) for c in columns[name])) for name in columns}


def map_latents(latents: Latents, function: Callable[[Tensor], Tensor]) -> Latents:
    return {name: Latent(*map(function, block)) for name, block in latents.items()}


class Cell(nn.Module):
    """Steps one block's h on, and holds the prior of its s.

    Args:
        deter: The size of h.
        stoch: The size of s.
        inputs: The size of what drives h.
        input_layers: Layers between that and the GRU.
        width: Units in the prior's hidden layer. The default is `deter`.
        context: The size of what the prior reads beside h.
    """

    def __init__(
        self,
        deter: int,
        stoch: int,
        inputs: int,
        *,
        input_layers: int = 1,
        width: int | None = None,
        context: int = 0,
    ) -> None:
        super().__init__()
        self.sizes = deter, stoch
        self.drive = nn.Sequential()
        for size in [inputs] + [deter] * (input_layers - 1):
            self.drive.extend(elu_layer(size, deter))
        self.gru = nn.GRUCell(deter, deter)
        self.prior = Mlp(deter + context, width or deter, 1, 2 * stoch)

    def forward(self, h: Tensor, *inputs: Tensor) -> Tensor:
        x = self.drive(torch.cat(inputs, dim=-1))
        # The GRU is spelt out, because torch.compile cannot trace its fused CUDA kernel.
        gru = self.gru
        x_reset, x_keep, x_new = F.linear(x, gru.weight_ih, gru.bias_ih).float().chunk(3, dim=-1)
        h_reset, h_keep, h_new = F.linear(h, gru.weight_hh, gru.bias_hh).float().chunk(3, dim=-1)
        new = torch.addcmul(x_new, (x_reset + h_reset).sigmoid(), h_new).tanh()
        return torch.lerp(new, h, (x_keep + h_keep).sigmoid())


class FactoredModel(WorldModel):
    """A world model with named blocks. The actor and imagination have only those in `signal`.

    Attributes:
        blocks: A cell for each block, in the order in which they step.
        signal: The names of the blocks that make up the state. The others are noise.
        state_size: The size of their features.
        controlled: The names of the blocks that the action drives.
        parents: The blocks whose last s drives a block, where that is not itself alone.
    """

    signal: tuple[str, ...]
    controlled: tuple[str, ...]
    parents: Mapping[str, Iterable[str]] = {}
    reward_head: Mlp

    def __init__(self, settings: Any, size: Size, actions: Actions, **blocks: Cell) -> None:
        super().__init__(settings, size, actions)
        self.blocks: Any = nn.ModuleDict(blocks)
        self.state_size = sum(sum(blocks[name].sizes) for name in self.signal)
        self.encoder = settings.make_encoder(size)
        self.actor = self.new_head(self.state_size, settings.actor_layers, 2 * actions.size)
        self.continue_head = self.new_head(self.state_size) if settings.termination else None

    def advance(self, name: str, last: Latents, action: Tensor, now: Latents) -> Tensor:
        """Returns a block's next h. `now` holds the blocks that have stepped already."""
        drive = [last[parent].s for parent in self.parents.get(name, [name])]
        if name in self.controlled:
            drive.append(action)
        return self.blocks[name](last[name].h, *drive)

    def prior(self, name: str, h: Tensor, now: Latents) -> Tensor:
        """Returns the outputs of a block's prior head."""
        return self.blocks[name].prior(h)

    @abc.abstractmethod
    def infer(self, last: Latents, action: Tensor, embedding: Tensor) -> Latents:
        """Samples every block from its posterior."""

    def reward(self, state: Tensor, action: Tensor, last_state: Tensor) -> Tensor:
        """Returns the reward that the policy works for."""
        return self.reward_head(state)[..., 0]

    @abc.abstractmethod
    def pictures(self, latents: Latents) -> tuple[Tensor, ...]:
        """Draws (B, T, ...) latents: the whole frame, and what the state and the noise show."""

    def new_decoder(self, inputs: int, channels: int = 3, **options: Any) -> Decoder:
        return Decoder(self.size[0], self.settings.depth, inputs, channels, **options)

    def new_head(self, inputs: int, layers: int = 2, outputs: int = 1) -> Mlp:
        return Mlp(inputs, self.settings.width, layers, outputs)

    def embed(self, frames: Tensor) -> Tensor:
        return self.encoder(frames)

    def state(self, latents: Latents) -> Tensor:
        """The features that the actor and the critic read."""
        return features(latents, self.signal)

    def noise(self, latents: Latents) -> Tensor:
        return features(latents, [name for name in self.blocks if name not in self.signal])

    def observe(self, frames: Tensor, actions: Tensor) -> Latents:
        """Filters (B, T, ...) sequences from the zero state. Each action led to its row's frame."""
        steps = [self._unpack(self.initial_state(frames))]
        for action, embedding in zip(actions.unbind(1), self.embed(frames).unbind(1), strict=True):
            steps.append(self.infer(steps[-1], action, embedding))
        return stack_steps(steps[1:])

    def predict(self, last: Latents, action: Tensor) -> Latents:
        """Samples the next step of the blocks in `last`, without seeing its frame."""
        now: dict[str, Latent] = {}
        for name in [name for name in self.blocks if name in last]:
            h = self.advance(name, last, action, now)
            now[name] = Latent.sample(h, self.prior(name, h, now))
        return now

    def imagine(self, start: Latents) -> tuple[Tensor, Tensor, Tensor]:
        """Rolls the actor out in the state alone, with gradients through the dynamics.

        Returns (B, 1 + horizon, D) states, and (B, horizon, ...) actions and log densities.
        """
        steps: list[Latents] = [{name: start[name] for name in self.signal}]
        choices = []
        for _ in range(self.settings.horizon):
            choices.append(squashed_sample(*self.policy(self.state(steps[-1]).detach())))
            steps.append(self.predict(steps[-1], choices[-1][0]))
        actions, log_probs = (torch.stack(c, dim=1) for c in zip(*choices, strict=True))
        return self.state(stack_steps(steps)), actions, log_probs

    def policy(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and the log deviation of an action, before its tanh."""
        mean, raw = self.actor(state).chunk(2, dim=-1)
        std = F.softplus(raw + math.log(math.expm1(self.settings.init_std))) + 1e-4
        return 5 * (mean / 5).tanh(), std.log()

    def initial_state(self, frame: Tensor) -> State:
        sizes = [n for h, s in (cell.sizes for cell in self.blocks.values()) for n in (h, s, s, s)]
        sizes.append(self.actions.size)
        return tuple(torch.zeros(len(frame), size, device=frame.device) for size in sizes)

    def act(self, frame: Tensor, state: State, explore: bool) -> tuple[Tensor, State]:
        now = self.infer(self._unpack(state), state[-1], self.embed(frame))
        mean, log_std = self.policy(self.state(now))
        if explore:
            noise = self.settings.action_noise * torch.randn_like(mean)
            action = (squashed_sample(mean, log_std)[0] + noise).clamp(-1, 1)
        else:
            samples, log_prob = squashed_sample(mean.expand(MODE_SAMPLES, -1, -1), log_std)
            action = samples.take_along_dim(log_prob.argmax(0)[None, :, None], dim=0)[0]
        return action, (*(part for name in self.blocks for part in now[name]), action)

    def _unpack(self, state: State) -> Latents:
        size = len(Latent._fields)
        return {n: Latent(*state[size * i : size * (i + 1)]) for i, n in enumerate(self.blocks)}

    def open_loop(self, frames: Tensor, actions: Tensor) -> Tensor:
        length = frames.shape[1]
        context = self.observe(frames, actions[:, :length])
        steps = [map_latents(context, partial(torch.select, dim=1, index=t)) for t in range(length)]
        for action in actions[:, length:].unbind(1):
            steps.append(self.predict(steps[-1], action))
        return (self.pictures(stack_steps(steps))[0] + 0.5).clamp(0, 1)

    def beliefs(self, frames: Tensor, actions: Tensor) -> dict[str, Tensor]:
        means = {n: b._replace(s=b.mean) for n, b in self.observe(frames, actions).items()}
        return {"state": self.state(means), "noise": self.noise(means)}

    def redraw(self, frames: Tensor, actions: Tensor) -> dict[str, Tensor]:
        whole, state, noise = self.pictures(self.observe(frames, actions))
        decoded = {"rebuilt": whole, "state image": state, "noise image": noise}
        return {name: (picture + 0.5).clamp(0, 1) for name, picture in decoded.items()}

    def fresh(self) -> Controller:
        return super().fresh().apply(glorot) if self.settings.glorot else super().fresh()

    def cells(self) -> Iterable[nn.Module]:
        return [m for m in self.modules() if isinstance(m, Encoder | Decoder | Cell)]


class OneDecoderModel(FactoredModel):
    """Draws from all blocks at once. To show some, it holds the others at their first step."""

    def __init__(self, settings: Any, size: Size, actions: Actions, **blocks: Cell) -> None:
        super().__init__(settings, size, actions, **blocks)
        self.decoder = self.new_decoder(sum(sum(cell.sizes) for cell in blocks.values()))

    def decode(self, latents: Latents) -> Tensor:
        return self.decoder(features(latents, self.blocks))

    def pictures(self, latents: Latents) -> tuple[Tensor, ...]:
        held = map_latents(latents, lambda x: x[:, :1].expand_as(x))
        state = {name: (latents if name in self.signal else held)[name] for name in latents}
        noise = {name: (held if name in self.signal else latents)[name] for name in latents}
        return tuple(map(self.decode, (latents, state, noise)))
