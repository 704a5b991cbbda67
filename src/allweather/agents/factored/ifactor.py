"""IFactor (Liu et al. 2023): four blocks, by whether each is controlled and bears on the reward."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Len
from torch import Tensor, nn

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks.distributions import kl
from allweather.agents.blocks.layers import Mlp
from allweather.agents.factored import SMALL, TINY, FactoredLearner, FactoredSettings, masked_mean
from allweather.agents.factored.layers import glorot
from allweather.agents.factored.model import Cell, Latent, Latents, OneDecoderModel
from allweather.agents.pixel import pixel_agent
from allweather.agents.schedule import Magnitude
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.media.frames import Size
from allweather.rollout.interface import Actions

BLOCKS = "1234"
RELEVANT = "12"
PARENTS = {"1": "12", "2": "12", "3": "3", "4": "4"}
PRIOR_SHARE = 0.8


@dataclass(frozen=True)
class Settings(FactoredSettings):
    """IFactor. Blocks 1 and 2 bear on the reward, and blocks 1 and 3 are controlled.

    Attributes:
        deter: The size of h in each block.
        stoch: The size of s in each.
        alpha: The weight of the KLs of blocks 1 and 2.
        beta: That of blocks 3 and 4.
        information_weight: The weight of the mutual-information terms.
        information_delay: Updates before they count.
        information_rate: The learning rate of the critics that estimate them.
    """

    reward_weight: Magnitude = 5.0
    entropy_weight: Magnitude = 1e-3
    deter: Annotated[tuple[Count, ...], Len(4, 4)] = (120, 40, 40, 40)
    stoch: Annotated[tuple[Count, ...], Len(4, 4)] = (20, 10, 10, 10)
    alpha: Magnitude = 2.0
    beta: Magnitude = 0.25
    information_weight: Magnitude = 0.1
    information_delay: Natural = 1100
    information_rate: Share = 1.2e-3


class Net(OneDecoderModel):
    signal = tuple(RELEVANT)
    controlled = ("1", "3")
    parents = PARENTS

    def __init__(self, settings: Settings, size: Size, actions: Actions) -> None:
        h, s = (dict(zip(BLOCKS, sizes, strict=True)) for sizes in (settings.deter, settings.stoch))
        cells = {}
        posteriors = {}
        for name, parents in PARENTS.items():
            drive = sum(s[p] for p in parents) + (actions.size if name in self.controlled else 0)
            cells[name] = Cell(h[name], s[name], drive, width=settings.width)
            inputs = sum(h[p] for p in parents) + settings.embedding
            posteriors[name] = Mlp(inputs, settings.width, 1, 2 * s[name])
        super().__init__(settings, size, actions, **cells)
        self.posteriors = nn.ModuleDict(posteriors)
        self.reward_head = self.new_head(self.state_size)

    def infer(self, last: Latents, action: Tensor, embedding: Tensor) -> Latents:
        h = {name: self.advance(name, last, action, {}) for name in BLOCKS}
        return {
            name: Latent.sample(h[name], self.posteriors[name](*map(h.get, parents), embedding))
            for name, parents in PARENTS.items()
        }


def mine(critic: nn.Module, x: Tensor, y: Tensor, valid: Tensor) -> Tensor:
    """Returns MINE's lower bound on I(x; y), from (N, ...) pairs of which only some are valid."""
    order = torch.rand(len(y), device=y.device).argsort()
    paired = critic(x, y)[:, 0]
    shuffled = critic(x, y[order])[:, 0]
    both = valid & valid[order]
    both = both | ~both.any()  # a tiny batch may have no such pair
    log_mean = shuffled.masked_fill(~both, -math.inf).logsumexp(0) - both.sum().log()
    return masked_mean(paired, valid) - log_mean


class IFactor(FactoredLearner):
    Net = Net
    updates: Tensor

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        (s1, s2, s3, s4) = settings.stoch
        a = setup.actions.size
        rest = [a + s1 + s2 + 1] * 2 + [sum(settings.stoch) + a] * 2
        sizes = map(sum, zip([s1 + s2, s3 + s4, s1 + s3, s2 + s4], rest, strict=True))
        self.estimators = nn.ModuleList(map(self.net.new_head, sizes)).apply(glorot)
        parameters = self.estimators.parameters()
        self.estimator_optimizer = self.adam(parameters, settings.information_rate)
        self.register_buffer("updates", torch.zeros(()))

    def pairs(self, batch: Batch, latents: Latents) -> list[tuple[Tensor, Tensor]]:
        """Returns the two sides of I1 to I4. Earlier steps take no gradient."""

        def now(names: str) -> Tensor:
            return torch.cat([latents[name].s[:, 1:] for name in names], dim=-1)

        def last(names: str) -> Tensor:
            return torch.cat([latents[name].s[:, :-1].detach() for name in names], dim=-1)

        action = batch["actions"][:, 1:]
        reward = batch["rewards"][:, 1:, None]
        sides = [([now(names), action, last(RELEVANT)], reward) for names in ("12", "34")]
        sides += [([now(names), last(BLOCKS)], action) for names in ("13", "24")]
        return [(torch.cat(x, dim=-1).flatten(0, 1), y.flatten(0, 1)) for x, y in sides]

    def information(self, batch: Batch, latents: Latents) -> Tensor:
        """Improves the four estimators, and returns their estimates."""
        valid = batch["valid"][:, 1:].flatten()
        terms = list(zip(self.estimators, self.pairs(batch, latents), strict=True))
        bounds = torch.stack([mine(critic, x.detach(), y, valid) for critic, (x, y) in terms])
        self.descend(self.estimator_optimizer, -bounds.sum(), self.clip)
        return torch.stack([mine(critic, x, y, valid) for critic, (x, y) in terms]).clamp(min=0)

    def divergence(self, name: str, latents: Latents) -> Tensor:
        q, p = self.posterior_and_prior(name, latents)
        return PRIOR_SHARE * kl(q.detach(), p) + (1 - PRIOR_SHARE) * kl(q, p.detach())

    def model_loss(self, batch: Batch, latents: Latents) -> tuple[Tensor, Metrics]:
        settings = self.settings
        image = self.image_loss(self.net.decode(latents), batch)
        reward = self.reward_loss(self.predict_rewards(latents, batch), batch)
        k1, k2, k3, k4 = (masked_mean(self.divergence(n, latents), batch["valid"]) for n in BLOCKS)
        i1, i2, i3, i4 = self.information(batch, latents)
        is_active = self.updates.add_(1) > settings.information_delay
        loss = settings.image_weight * image + settings.reward_weight * reward
        loss = loss + settings.alpha * (k1 + k2) + settings.beta * (k3 + k4)
        loss = loss - is_active * settings.information_weight * (i1 - i2 + i3 - i4)
        kls = {"state_kl": k1 + k2, "noise_kl": k3 + k4}
        information = {"reward_information": i1 - i2, "action_information": i3 - i4}
        return loss, {"image_loss": image, "reward_loss": reward, **kls, **information}


PRESETS = {
    "default": Settings(),
    "robodesk": Settings(eval_every=5000),
    "large": Settings(deter=(512, 170, 170, 170), stoch=(32, 16, 16, 16)),
    "small": Settings(**SMALL, deter=(64, 24, 24, 24), stoch=(12, 8, 8, 8)),
    "debug": Settings(**TINY, deter=(8, 4, 5, 6), stoch=(3, 2, 1, 4), information_delay=1),
}
IFACTOR = pixel_agent(IFactor, PRESETS)
