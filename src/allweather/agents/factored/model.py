"""What every factored world model does with its blocks: observe, imagine, draw and act."""

import abc
import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.blocks.distributions import squashed_sample
from allweather.agents.blocks.layers import Mlp
from allweather.agents.controller import Controller, State, WorldModel
from allweather.agents.factored.cell import (
    Cell,
    Latent,
    Latents,
    between,
    features,
    map_latents,
    stack_steps,
)
from allweather.agents.factored.layers import Decoder, Encoder, glorot
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

MODE_SAMPLES = 100


class Pictures(NamedTuple):
    """A frame as a model draws it, and what its state and its noise show of it."""

    whole: Tensor
    state: Tensor
    noise: Tensor


class FactoredModel(WorldModel):
    """A world model with named blocks. The actor and imagination have only those in `signal`.

    Attributes:
        blocks: A cell for each block, in the order in which they step.
        signal: The names of the blocks that make up the state. The others are noise.
        state_size: The size of their features.
    """

    signal: tuple[str, ...]
    reward_head: Mlp

    def __init__(self, settings: Any, size: Size, actions: Actions, **blocks: Cell) -> None:
        super().__init__(settings, size, actions)
        self.blocks: Any = nn.ModuleDict(blocks)
        self.state_size = sum(sum(blocks[name].sizes) for name in self.signal)
        self.encoder = settings.make_encoder(size)
        self.actor = self.new_head(self.state_size, settings.actor_layers, 2 * actions.size)
        self.continue_head = self.new_head(self.state_size) if settings.termination else None

    @abc.abstractmethod
    def advance(self, name: str, last: Latents, action: Tensor, now: Latents) -> Tensor:
        """Returns a block's next h. `now` holds the blocks that have stepped already."""

    def prior(self, name: str, h: Tensor, now: Latents) -> Tensor:
        """Returns the outputs of a block's prior head."""
        return self.blocks[name].prior(h)

    @abc.abstractmethod
    def infer(self, last: Latents, action: Tensor, embedding: Tensor) -> Latents:
        """Samples every block from its posterior."""

    def reward(self, now: Latents, action: Tensor, last: Latents) -> Tensor:
        """Returns the reward that the policy works for. It reads no noise."""
        return self.reward_head(self.state(now))[..., 0]

    @abc.abstractmethod
    def pictures(self, latents: Latents) -> Pictures:
        """Draws (B, T, ...) latents."""

    def new_decoder(self, inputs: int, channels: int = 3, refinements: int = 0) -> Decoder:
        return Decoder(self.size[0], self.settings.depth, inputs, channels, refinements)

    def new_head(self, inputs: int, layers: int = 2, outputs: int = 1) -> Mlp:
        return Mlp(inputs, self.settings.width, layers, outputs)

    def embed(self, frames: Tensor) -> Tensor:
        return self.encoder(frames)

    def state(self, latents: Latents) -> Tensor:
        """The features that the actor and the critic read."""
        return features(latents, self.signal)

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

    def imagine(self, start: Latents) -> tuple[Latents, Tensor, Tensor]:
        """Rolls the actor out in the state alone, with gradients through the dynamics.

        Returns (B, 1 + horizon, ...) latents, and (B, horizon, ...) actions and log densities.
        """
        steps: list[Latents] = [{name: start[name] for name in self.signal}]
        choices = []
        for _ in range(self.settings.horizon):
            choices.append(squashed_sample(*self.policy(self.state(steps[-1]).detach())))
            steps.append(self.predict(steps[-1], choices[-1][0]))
        actions, log_probs = (torch.stack(c, dim=1) for c in zip(*choices, strict=True))
        return stack_steps(steps), actions, log_probs

    def policy(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and the log deviation of an action, before its tanh."""
        mean, raw = self.actor(state).chunk(2, dim=-1)
        std = F.softplus(raw + math.log(math.expm1(self.settings.init_std))) + 1e-4
        return 5 * (mean / 5).tanh(), std.log()

    def initial_state(self, frame: Tensor) -> State:
        zeros = [cell.zeros(len(frame), frame.device) for cell in self.blocks.values()]
        action = torch.zeros(len(frame), self.actions.size, device=frame.device)
        return *(part for block in zeros for part in block), action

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
        return (self.pictures(stack_steps(steps)).whole + 0.5).clamp(0, 1)

    def beliefs(self, frames: Tensor, actions: Tensor) -> dict[str, Tensor]:
        means = {n: b._replace(s=b.mean) for n, b in self.observe(frames, actions).items()}
        noise = [name for name in self.blocks if name not in self.signal]
        return {"state": self.state(means), "noise": features(means, noise)}

    def redraw(self, frames: Tensor, actions: Tensor) -> dict[str, Tensor]:
        whole, state, noise = self.pictures(self.observe(frames, actions))
        decoded = {"rebuilt": whole, "state image": state, "noise image": noise}
        return {name: (picture + 0.5).clamp(0, 1) for name, picture in decoded.items()}

    def fresh(self) -> Controller:
        return super().fresh().apply(glorot)

    def cells(self) -> Iterable[nn.Module]:
        return [m for m in self.modules() if isinstance(m, Encoder | Decoder | Cell)]


class OneDecoderModel(FactoredModel):
    """Draws from all blocks at once. To show some, it holds the others at their first step."""

    def __init__(self, settings: Any, size: Size, actions: Actions, **blocks: Cell) -> None:
        super().__init__(settings, size, actions, **blocks)
        self.decoder = self.new_decoder(sum(sum(cell.sizes) for cell in blocks.values()))

    def decode(self, latents: Latents) -> Tensor:
        return self.decoder(features(latents, self.blocks))

    def pictures(self, latents: Latents) -> Pictures:
        held = {
            name: Latent(*(x.expand_as(y) for x, y in zip(block, latents[name], strict=True)))
            for name, block in between(latents, 0, 1).items()
        }
        state = {name: (latents if name in self.signal else held)[name] for name in latents}
        noise = {name: (held if name in self.signal else latents)[name] for name in latents}
        return Pictures(*map(self.decode, (latents, state, noise)))
