"""DreamerV3's actor and world model, whose state is a block GRU's h and categorical latents, z."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from allweather.agents.blocks.distributions import Gaussian
from allweather.agents.blocks.twohot import TwoHot
from allweather.agents.controller import State, WorldModel
from allweather.agents.dreamerv3.layers import BLOCKS, BlockLinear, Decoder, Head, NormAct, layer
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

BINS = 255
UNIMIX = 0.01


def unimix(logits: Tensor) -> Tensor:
    """Returns probabilities over the last axis, of which 1% is uniform."""
    return (1 - UNIMIX) * logits.float().softmax(-1) + UNIMIX / logits.shape[-1]


def one_hot(index: Tensor, classes: int) -> Tensor:
    return (index[..., None] == torch.arange(classes, device=index.device)).float()


def sample_index(p: Tensor) -> Tensor:
    """Samples indices over the last axis."""
    threshold = torch.rand_like(p[..., :1])
    return (p.detach().cumsum(-1)[..., :-1] < threshold).sum(-1)


def sample(p: Tensor) -> Tensor:
    """Samples (..., latents, classes) into a flat z, with a straight-through gradient."""
    return (one_hot(sample_index(p), p.shape[-1]) + (p - p.detach())).flatten(-2)


def free_kl(q: Tensor, p: Tensor, free_nats: float) -> Tensor:
    """Returns max(free_nats, KL(q ‖ p)), with the KL summed over a step's latents first."""
    return (q * (q.log() - p.log())).sum((-2, -1)).clamp(min=free_nats)


class BlockGru(nn.Module):
    """Steps h on from the last h, z and action."""

    def __init__(self, settings: Any, action_size: int) -> None:
        super().__init__()
        deter = settings.deter
        inputs = deter, settings.latents * settings.classes, action_size
        self.inputs = nn.ModuleList(layer(size, settings.width) for size in inputs)
        self.hidden = BlockLinear(deter + BLOCKS * 3 * settings.width, deter)
        self.norm = NormAct(deter)
        self.gates = BlockLinear(deter, 3 * deter)

    def forward(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        action = action / action.detach().abs().clamp(min=1)
        parts = [f(x) for f, x in zip(self.inputs, (h, z, action), strict=True)]
        shared = torch.cat(parts, dim=-1)[:, None].expand(-1, BLOCKS, -1)
        h = h.unflatten(1, (BLOCKS, -1))
        x = self.norm(self.hidden(torch.cat([h.to(shared.dtype), shared], dim=-1)).flatten(1))
        reset, candidate, update = self.gates(x.unflatten(1, (BLOCKS, -1))).float().chunk(3, -1)
        candidate = (reset.sigmoid() * candidate).tanh()
        return torch.lerp(h, candidate, (update - 1).sigmoid()).flatten(1)


class Categoricals(nn.Module):
    """Gives the probabilities of z, (..., latents, classes), from its joined inputs."""

    def __init__(self, settings: Any, inputs: int, layers: int) -> None:
        super().__init__()
        self.shape = settings.latents, settings.classes
        self.logits = Head(inputs, settings.width, layers, settings.latents * settings.classes, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        return unimix(self.logits(torch.cat(inputs, dim=-1)).unflatten(-1, self.shape))


class RSSM(nn.Module):
    """One step with a frame's embedding. Returns h, z and the posterior's probabilities."""

    def __init__(self, settings: Any, action_size: int, embedding: int) -> None:
        super().__init__()
        self.gru = BlockGru(settings, action_size)
        self.posterior = Categoricals(settings, settings.deter + embedding, layers=1)

    def forward(
        self, h: Tensor, z: Tensor, action: Tensor, embedding: Tensor, first: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        keep = ~first[:, None]
        h = self.gru(h * keep, z * keep, action * keep)
        posterior = self.posterior(h, embedding)
        return h, sample(posterior), posterior


class OneHotCategorical(NamedTuple):
    """The actor's distribution over discrete actions, which are one-hot here."""

    p: Tensor

    def sample(self) -> Tensor:
        return one_hot(sample_index(self.p), self.p.shape[-1])

    def mode(self) -> Tensor:
        return one_hot(self.p.argmax(-1), self.p.shape[-1])

    def log_prob(self, action: Tensor) -> Tensor:
        return (action * self.p.log()).sum(-1)

    def entropy(self) -> Tensor:
        return -(self.p * self.p.log()).sum(-1)


class Net(WorldModel):
    """All but the critic. A state s is h and z, joined."""

    def __init__(self, settings: Any, size: Size, actions: Actions) -> None:
        super().__init__(settings, size, actions)
        self.sizes = settings.deter, settings.latents * settings.classes
        features = sum(self.sizes)
        self.encoder = settings.make_encoder(size)
        self.decoder = Decoder(settings, size)
        self.rssm = RSSM(settings, actions.size, self.encoder.features)
        self.prior = Categoricals(settings, settings.deter, layers=2)
        self.reward = Head(features, settings.width, 1, BINS, scale=0)
        self.continue_head = Head(features, settings.width, 1, 1, scale=1)
        outputs = actions.size * (1 if actions.discrete else 2)
        self.actor = Head(features, settings.width, settings.layers, outputs, scale=0.01)
        self.twohot = TwoHot(BINS, 20, raw=True)

    def policy(self, s: Tensor) -> Gaussian | OneHotCategorical:
        """The actor's distribution. Continuous samples are not squashed."""
        if self.actions.discrete:
            return OneHotCategorical(unimix(self.actor(s)))
        mean, raw = self.actor(s).chunk(2, dim=-1)
        return Gaussian(mean.tanh(), 0.1 + 0.9 * (raw + 2).sigmoid())

    def vectors(self, actions: Tensor) -> Tensor:
        """Turns stored actions into the RSSM's input."""
        return one_hot(actions, self.actions.size) if self.actions.discrete else actions

    def observe(
        self, h: Tensor, z: Tensor, frames: Tensor, actions: Tensor, first: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Filters (B, T, ...) sequences, in which each action led to its row's frame.

        Returns h, z and the posterior's probabilities at every step.
        """
        embeddings = self.encoder(frames.flatten(0, 1)).unflatten(0, first.shape)
        steps = []
        for row in zip(*(x.unbind(1) for x in (actions, embeddings, first)), strict=True):
            h, z, posterior = self.rssm(h, z, *row)
            steps.append((h, z, posterior))
        h, z, posterior = (torch.stack(column, dim=1) for column in zip(*steps, strict=True))
        return h, z, posterior

    def predict(self, s: Tensor, action: Tensor) -> Tensor:
        """Samples the next state without seeing its frame."""
        h = self.rssm.gru(*s.split(self.sizes, dim=-1), action)
        return torch.cat([h, sample(self.prior(h))], dim=-1)

    def decode(self, s: Tensor) -> Tensor:
        """Maps (B, T, D) states to (B, T, H, W, 3) in [0, 1]."""
        return self.decoder(*s.flatten(0, 1).split(self.sizes, dim=-1)).unflatten(0, s.shape[:2])

    def initial_state(self, frame: Tensor) -> State:
        sizes = *self.sizes, self.actions.size
        return tuple(torch.zeros(len(frame), size, device=frame.device) for size in sizes)

    def act(self, frame: Tensor, state: State, explore: bool) -> tuple[Tensor, State]:
        never = torch.zeros(len(frame), dtype=torch.bool, device=frame.device)
        h, z, _ = self.rssm(*state, self.encoder(frame), never)
        policy = self.policy(torch.cat([h, z], dim=-1))
        action = policy.sample() if explore else policy.mode()
        return action.argmax(-1) if self.actions.discrete else action, (h, z, action)

    def open_loop(self, frames: Tensor, actions: Tensor) -> Tensor:
        context = frames.shape[1]
        h, z, _ = self._observe_from_start(frames, actions[:, :context])
        states = list(torch.cat([h, z], dim=-1).unbind(1))
        for action in self.vectors(actions[:, context:]).unbind(1):
            states.append(self.predict(states[-1], action))
        return self.decode(torch.stack(states, dim=1))

    def beliefs(self, frames: Tensor, actions: Tensor) -> dict[str, Tensor]:
        h, _, posterior = self._observe_from_start(frames, actions)
        return {"state": torch.cat([h, posterior.flatten(2)], dim=-1)}

    def _observe_from_start(self, frames: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first = (torch.arange(frames.shape[1], device=frames.device) == 0).expand(len(frames), -1)
        h, z, _ = self.initial_state(frames)
        return self.observe(h, z, frames, self.vectors(actions), first)

    def cells(self) -> Iterable[nn.Module]:
        return [self.encoder, self.decoder, self.rssm, self.rssm.gru, self.prior, self.actor]
