"""TIA (Fu et al. 2021): a task model and a distractor model, which must not know the reward."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks.layers import Mlp
from allweather.agents.factored import SMALL, TINY, FactoredLearner, FactoredSettings, masked_mean
from allweather.agents.factored.layers import MaskMixer, glorot
from allweather.agents.factored.model import Cell, FactoredModel, Latent, Latents, features
from allweather.agents.pixel import pixel_agent
from allweather.agents.schedule import Magnitude
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

MODELS = ("task", "distractor")


@dataclass(frozen=True)
class Settings(FactoredSettings):
    """TIA.

    Attributes:
        deter: The size of h, in each of the two models.
        stoch: The size of s in each.
        free_nats: The mean KL of each that costs nothing.
        alone_weight: How much it counts that the distractor model draws the whole frame alone.
        adversary_weight: How much it counts that the reward cannot be read from that model.
        adversary_steps: Steps that the head which tries to takes on each batch.
        seed_relu: Whether a ReLU follows each decoder's first layer. The authors have none.
    """

    first_updates: Natural | None = 100
    depth: Count = 26
    deter: Count = 200
    stoch: Count = 30
    free_nats: Magnitude = 3.0
    alone_weight: Magnitude = 1.5
    adversary_weight: Magnitude = 20_000.0
    adversary_steps: Count = 20
    seed_relu: bool = False

    precision = "bfloat16"


class Net(FactoredModel):
    signal = ("task",)
    controlled = MODELS

    def __init__(self, settings: Settings, size: Size, actions: Actions) -> None:
        h = settings.deter
        s = settings.stoch
        cells = {name: Cell(h, s, s + actions.size) for name in MODELS}
        super().__init__(settings, size, actions, **cells)
        self.distractor_encoder = settings.make_encoder(size)
        posteriors = {name: Mlp(h + settings.embedding, h, 1, 2 * s) for name in MODELS}
        self.posteriors = nn.ModuleDict(posteriors)
        new_decoder = functools.partial(self.new_decoder, h + s, seed_relu=settings.seed_relu)
        self.decoders = nn.ModuleDict({name: new_decoder(6) for name in MODELS})
        self.mixer = MaskMixer()
        self.lone_decoder = new_decoder()
        self.reward_head = self.new_head(h + s)

    def embed(self, frames: Tensor) -> Tensor:
        return torch.cat([self.encoder(frames), self.distractor_encoder(frames)], dim=-1)

    def infer(self, last: Latents, action: Tensor, embedding: Tensor) -> Latents:
        now = {}
        for name, part in zip(MODELS, embedding.chunk(2, dim=-1), strict=True):
            h = self.advance(name, last, action, {})
            now[name] = Latent.sample(h, self.posteriors[name](h, part))
        return now

    def pictures(self, latents: Latents) -> tuple[Tensor, ...]:
        task, distractor = self.mixer(*(self.decoders[n](features(latents, [n])) for n in MODELS))
        return task + distractor, task, distractor


class Tia(FactoredLearner):
    Net = Net

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.adversary = self.net.new_head(settings.deter + settings.stoch).apply(glorot)
        self.adversary_optimizer = self.adam(self.adversary.parameters(), settings.model_rate)

    def model_groups(self) -> Iterable[tuple[list[nn.Parameter], float]]:
        def weights(*modules: Any) -> list[nn.Parameter]:
            return list(nn.ModuleList(modules).parameters())

        net = self.net
        task, distractor = ((net.blocks[name], net.posteriors[name]) for name in MODELS)
        yield weights(net.encoder, *task, net.reward_head, net.continue_head), self.clip
        yield weights(net.distractor_encoder, *distractor, net.lone_decoder), self.clip
        # The paper's two losses each hold the mixed image, and their sum trains these. Here it
        # counts once, which to Adam is the same at half the limit.
        yield weights(net.decoders, net.mixer), self.clip / 2

    def model_loss(self, batch: Batch, latents: Latents) -> tuple[Tensor, Metrics]:
        settings = self.settings
        valid = batch["valid"]
        distractor = self.net.noise(latents)
        for _ in range(settings.adversary_steps):
            predicted = self.adversary(distractor[:, 1:].detach())[..., 0]
            self.descend(self.adversary_optimizer, self.reward_loss(predicted, batch), self.clip)
        state_kl, noise_kl = (masked_mean(self.divergence(n, latents), valid) for n in MODELS)
        terms = {
            "image_loss": self.image_loss(self.net.pictures(latents)[0], batch),
            "alone_loss": self.image_loss(self.net.lone_decoder(distractor), batch),
            "reward_loss": self.reward_loss(self.predict_rewards(latents, batch), batch),
            "adversary_loss": self.reward_loss(self.adversary(distractor[:, 1:])[..., 0], batch),
        }
        images = terms["image_loss"] + settings.alone_weight * terms["alone_loss"]
        loss = settings.image_weight * images + settings.reward_weight * terms["reward_loss"]
        loss = loss + state_kl.clamp(min=settings.free_nats)
        loss = loss + noise_kl.clamp(min=settings.free_nats)
        loss = loss - settings.adversary_weight * terms["adversary_loss"]
        return loss, terms | {"state_kl": state_kl, "noise_kl": noise_kl}


PRESETS = {
    "default": Settings(),
    "robodesk": Settings(eval_every=5000),
    "large": Settings(deter=512, stoch=32),
    "small": Settings(
        **SMALL,
        deter=64,
        stoch=16,
        free_nats=0.0,
        adversary_weight=1000.0,
        adversary_steps=4,
    ),
    "debug": Settings(**TINY, deter=8, stoch=3, adversary_steps=2),
}
TIA = pixel_agent(Tia, PRESETS)
