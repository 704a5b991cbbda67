"""The state and noise belief world model (Cao et al.), and our mask-guided split of its images."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks.layers import Mlp
from allweather.agents.factored import settings as shared
from allweather.agents.factored.cell import Cell, Latent, Latents, features, map_latents
from allweather.agents.factored.guide import Guide
from allweather.agents.factored.layers import MaskMixer, centred
from allweather.agents.factored.learner import FactoredLearner, masked_mean
from allweather.agents.factored.model import FactoredModel, Pictures
from allweather.agents.pixel import pixel_agent
from allweather.agents.schedule import Magnitude
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural
from allweather.core.errors import InputError
from allweather.media.frames import Size
from allweather.rollout.interface import Actions
from allweather.rollout.runner import Columns, Info

# The published β of each suite, and the exceptions. RoboDesk has one setting under every suite.
SUITE_BETAS = {"clean": 1.0, "video-uniform": 0.125, "video-diverse": 0.25}
TASK_BETAS = {("ball-in-cup-catch", "video-uniform"): 0.25, ("cheetah-run", "video-diverse"): 0.125}
SIMULATOR_WEIGHTS: dict[tuple[str, ...], dict[str, Any]] = {
    ("robodesk",): {"alpha": 2.0, "beta": 0.125, "symmetric": False}
}


@dataclass(frozen=True)
class Settings(shared.Settings):
    """The belief model. None means the published value for the task and the suite.

    Attributes:
        deter: The size of h, in the state and in the noise.
        stoch: The size of s in each.
        alpha: The weight of the state's KL.
        beta: The weight of the noise's KL.
        free_nats: The state's KL of a step that costs nothing.
        refinements: 3×3 convolutions that the state's decoder has for each stage.
        symmetric: Whether the noise's decoder has them too.
        composition: The two images are summed, or mixed by a learnt mask.
        exact_noise_prior: Whether the noise's prior also reads the current state.
        reward_shapes: Off, the reward's loss trains its head alone: the "no reward" ablation.
        kl_shapes: Off, the KLs train the priors' heads alone: the "no KL" ablation.
        guide: Trains the state's decoder on the foreground and the noise's on the rest, with masks
            from the "simulator" or from the named adapter.
    """

    eval_every: Natural = 5000
    deter: Count = 120
    stoch: Count = 20
    alpha: Magnitude | None = None
    beta: Magnitude | None = None
    free_nats: Magnitude = 3.0
    refinements: Natural = 1
    symmetric: bool | None = None
    composition: Literal["sum", "mask"] = "sum"
    exact_noise_prior: bool = False
    reward_shapes: bool = True
    kl_shapes: bool = True
    guide: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.guide is not None:
            object.__setattr__(self, "guide", str(self.guide))
            if not self.guide:
                raise InputError("The guide is empty. Give simulator or an adapter.")
            if self.composition == "mask":
                raise InputError("A guide gives the mask itself. Leave `composition` out.")

    def published(self, setup: Setup) -> dict[str, Any]:
        suite = setup.config.suite.name
        if "video-uniform" in suite:
            suite = "video-uniform"
        elif suite != "clean":
            suite = "video-diverse"
        beta = TASK_BETAS.get((setup.task.name, suite), SUITE_BETAS[suite])
        weights = {"alpha": 1.0, "beta": beta, "symmetric": suite == "clean"}
        return super().published(setup) | SIMULATOR_WEIGHTS.get(setup.task.requires, weights)


class Net(FactoredModel):
    signal = ("state",)

    def __init__(self, settings: Any, size: Size, actions: Actions) -> None:
        h = settings.deter
        s = settings.stoch
        e = settings.embedding
        state = Cell(h, s, s + actions.size)
        noise = Cell(h, s, s, context=(h + s) * settings.exact_noise_prior)
        super().__init__(settings, size, actions, state=state, noise=noise)
        self.noise_posterior = Mlp(2 * h + e, h, 1, 2 * s)
        self.state_posterior = Mlp(2 * h + s + e, h, 1, 2 * s)
        self.reward_head = self.new_head(2 * (h + s) + actions.size)
        self.mixer = MaskMixer() if settings.composition == "mask" else None
        channels = 6 if self.mixer else 3
        deep = settings.refinements
        # Under a guide, a fourth channel draws the mask.
        self.state_decoder = self.new_decoder(h + s, 4 if settings.guide else channels, deep)
        self.noise_decoder = self.new_decoder(h + s, channels, deep * settings.symmetric)

    def advance(self, name: str, last: Latents, action: Tensor, now: Latents) -> Tensor:
        if name == "state":
            return self.blocks[name](last[name].h, last[name].s, action)
        return self.blocks[name](last[name].h, last[name].s)

    def prior(self, name: str, h: Tensor, now: Latents) -> Tensor:
        if name == "noise" and self.settings.exact_noise_prior:
            return self.blocks[name].prior(h, self.state(now))
        return super().prior(name, h, now)

    def infer(self, last: Latents, action: Tensor, embedding: Tensor) -> Latents:
        h_state, h_noise = (self.advance(name, last, action, {}) for name in ("state", "noise"))
        noise = Latent.sample(h_noise, self.noise_posterior(h_noise, h_state, embedding))
        state = Latent.sample(h_state, self.state_posterior(h_state, h_noise, noise.s, embedding))
        return {"state": state, "noise": noise}

    def reward(self, now: Latents, action: Tensor, last: Latents) -> Tensor:
        return self.reward_head(self.state(now), action, self.state(last))[..., 0]

    def decode(self, latents: Latents) -> tuple[Tensor, Tensor]:
        """Returns what the state's decoder gives, and the noise's."""
        state = self.state_decoder(self.state(latents))
        noise = self.noise_decoder(features(latents, ["noise"]))
        return self.mixer(state, noise) if self.mixer else (state, noise)

    def pictures(self, latents: Latents) -> Pictures:
        state, noise = self.decode(latents)
        if not self.settings.guide:
            return Pictures(state + noise, state, noise)
        on_black = state[..., :3] - 0.5
        mask = state[..., 3:].clamp(0, 1)
        return Pictures(on_black + (1 - mask) * (noise + 0.5), on_black, noise)


class Belief(FactoredLearner):
    Net = Net

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.guide = Guide(settings.guide, setup) if settings.guide else None

    def model_loss(self, batch: Batch, latents: Latents) -> tuple[Tensor, Metrics]:
        settings = self.settings
        valid = batch["valid"]
        state, noise = self.net.decode(latents)
        if self.guide:
            image = self.guided_loss(state, noise, batch)
        else:
            image = self.image_loss(state + noise, batch)
        rewarded = latents if settings.reward_shapes else map_latents(latents, Tensor.detach)
        reward = self.reward_loss(self.predict_rewards(rewarded, batch), batch)
        bound = latents if settings.kl_shapes else map_latents(latents, Tensor.detach)
        state_kl, noise_kl = (self.divergence(name, bound) for name in ("state", "noise"))
        loss = settings.image_weight * image + settings.reward_weight * reward
        loss = loss + settings.alpha * masked_mean(state_kl.clamp(min=settings.free_nats), valid)
        loss = loss + settings.beta * masked_mean(noise_kl, valid)
        kls = {"state_kl": masked_mean(state_kl, valid), "noise_kl": masked_mean(noise_kl, valid)}
        return loss, {"image_loss": image, "reward_loss": reward, **kls}

    def guided_loss(self, state: Tensor, noise: Tensor, batch: Batch) -> Tensor:
        """The state draws the foreground on black, and its mask. The noise draws what is left."""
        mask = batch["masks"][..., None].float()
        frames = batch["frames"]
        front = (state - torch.cat([mask * frames / 255, mask], dim=-1)).square().sum((2, 3, 4))
        back = ((1 - mask) * (noise - centred(frames)).square()).sum((2, 3, 4))
        return 0.5 * masked_mean(front + back, batch["valid"])

    def record(self, obs: np.ndarray, info: Info) -> dict[str, Any]:
        return {"frames": obs} | ({"masks": self.guide.of_step(obs, info)} if self.guide else {})

    def stored(self, episode: Columns) -> dict[str, Any]:
        masks = {"masks": self.guide.of_episode(episode)} if self.guide else {}
        return super().stored(episode) | masks

    @classmethod
    def env_options(cls, settings: Settings, setup: Setup) -> dict[str, Any]:
        return Guide(settings.guide, setup).env_options if settings.guide else {}

    @classmethod
    def row_bytes(cls, settings: Settings, setup: Setup) -> int:
        assert setup.spec.size
        return super().row_bytes(settings, setup) + bool(settings.guide) * setup.spec.size[0] ** 2


PRESETS = {
    "default": Settings(),
    "robodesk": Settings(),
    "large": Settings(deter=512, stoch=32),
    "small": Settings(**shared.SMALL, deter=64, stoch=16, free_nats=0.0),
    "debug": Settings(**shared.TINY, deter=8, stoch=3),
}
BELIEF = pixel_agent(Belief, PRESETS)
