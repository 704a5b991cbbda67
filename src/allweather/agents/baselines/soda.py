"""SODA (Hansen and Wang 2021): the encoder learns that an overlaid view means the same as a plain.

The critic and the actor never see an overlay.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents import sac
from allweather.agents.base import Batch, Metrics
from allweather.agents.baselines import cropping
from allweather.agents.blocks import layers, overlay_pictures, random_crop, random_overlay
from allweather.agents.blocks.layers import frozen_copy, soft_update
from allweather.agents.pixel import pixel_agent
from allweather.agents.samplers import Sampler
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Share


@dataclass(frozen=True)
class Settings(cropping.Settings):
    """SODA.

    Attributes:
        overlays: How many pictures there are to overlay. They are generated training backgrounds.
        aux_batch: Stacks in an auxiliary update, which are drawn apart from the critic's.
        aux_rate: Its learning rate.
        aux_tau: How far its own target moves after each.
    """

    overlays: Count = 512
    aux_batch: Annotated[int, Ge(2)] = 256
    aux_rate: Share = 3e-4
    aux_tau: Share = 0.005


@dataclass(frozen=True)
class TwoBatches(Sampler):
    """Adds `aux_frames`: as many stacks as `aux_batch`, drawn apart."""

    aux_batch: int = 0

    def sample(self, replay: Any, rng: Generator, batch_size: int) -> dict[str, Tensor]:
        stacks = replay.windows(rng, self.aux_batch, Sampler(self.before))["frames"]
        return super().sample(replay, rng, batch_size) | {"aux_frames": stacks}


def projector(inputs: int, width: int) -> nn.Sequential:
    """Its norm always takes the batch's own statistics, in the target too."""
    norm = nn.BatchNorm1d(width, track_running_stats=False)
    net = nn.Sequential(nn.Linear(inputs, width), norm, nn.ReLU(), nn.Linear(width, width))
    return net.apply(layers.orthogonal)


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean squared error of (B, D) vectors of unit length, which is (2 − 2·cos) / D."""
    return F.mse_loss(F.normalize(prediction.float()), F.normalize(target.detach().float()))


class Soda(cropping.CroppingSac):
    pictures: Tensor

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.sampler = TwoBatches(*self.window, aux_batch=settings.aux_batch)
        pictures = overlay_pictures(settings.overlays, settings.crop_size(self.net.size))
        self.register_buffer("pictures", pictures, persistent=False)
        self.projector = projector(self.net.encoder.features, settings.trunk_width)
        self.predictor = projector(settings.trunk_width, settings.trunk_width)
        self.aux_target = frozen_copy(nn.Sequential(self.net.encoder, self.projector))
        trained = sac.weights_of(self.net.encoder, self.projector, self.predictor)
        self.aux_optimizer = self.adam(trained, settings.aux_rate)

    def aux_loss(self, batch: Batch, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        first, second = (random_crop(batch["aux_frames"], self.settings.margin) for _ in range(2))
        features = self.net.encoder(random_overlay(first, self.pictures))
        return byol_loss(self.predictor(self.projector(features)), self.aux_target(second))

    def update_aux(self, batch: Batch, obs: Tensor, action: Tensor, next_obs: Tensor) -> Metrics:
        metrics = super().update_aux(batch, obs, action, next_obs)
        soft_update(self.aux_target[0], self.net.encoder, self.settings.aux_tau)
        soft_update(self.aux_target[1], self.projector, self.settings.aux_tau)
        return metrics


PRESETS = {
    "default": Settings(),
    "small": Settings(**sac.small(), aux_batch=32, aux_tau=0.02),
    "debug": Settings(**sac.DEBUG, shift=2, overlays=4, aux_batch=4),
}
SODA = pixel_agent(Soda, PRESETS)
