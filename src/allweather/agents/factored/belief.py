"""The state and noise belief world model (Cao et al.), and our mask-guided split of its images."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.runtime import Adapter
from allweather.agents.base import Batch, Metrics
from allweather.agents.blocks.layers import Mlp
from allweather.agents.factored import (
    SMALL,
    TINY,
    FactoredLearner,
    FactoredSettings,
    masked_mean,
    published_beta,
)
from allweather.agents.factored.layers import MaskMixer, centred
from allweather.agents.factored.model import Cell, FactoredModel, Latent, Latents, map_latents
from allweather.agents.pixel import pixel_agent
from allweather.agents.schedule import Magnitude
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural
from allweather.core.errors import InputError
from allweather.envs.registry import base_name
from allweather.media.frames import Size
from allweather.rollout.interface import Actions
from allweather.rollout.runner import Columns, Info

SIMULATOR = "simulator"
FRAMES_AT_ONCE = 64
# RoboDesk has one setting under every suite.
TASK_WEIGHTS = {"robodesk-tv": {"alpha": 2.0, "beta": 0.125, "symmetric": False}}


@dataclass(frozen=True)
class Settings(FactoredSettings):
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
    glorot: bool = False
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
        is_clean = setup.config.suite.name == "clean"
        weights = {"alpha": 1.0, "beta": published_beta(setup), "symmetric": is_clean}
        return super().published(setup) | TASK_WEIGHTS.get(base_name(setup.task.name), weights)


class Net(FactoredModel):
    signal = ("state",)
    controlled = ("state",)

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
        self.state_decoder = self.new_decoder(
            h + s, 4 if settings.guide else channels, refinements=deep
        )
        self.noise_decoder = self.new_decoder(
            h + s, channels, refinements=deep * settings.symmetric
        )

    def prior(self, name: str, h: Tensor, now: Latents) -> Tensor:
        if name == "noise" and self.settings.exact_noise_prior:
            return self.blocks[name].prior(h, self.state(now))
        return super().prior(name, h, now)

    def infer(self, last: Latents, action: Tensor, embedding: Tensor) -> Latents:
        h_state, h_noise = (self.advance(name, last, action, {}) for name in ("state", "noise"))
        noise = Latent.sample(h_noise, self.noise_posterior(h_noise, h_state, embedding))
        state = Latent.sample(h_state, self.state_posterior(h_state, h_noise, noise.s, embedding))
        return {"state": state, "noise": noise}

    def reward(self, state: Tensor, action: Tensor, last_state: Tensor) -> Tensor:
        return self.reward_head(state, action, last_state)[..., 0]

    def decode(self, latents: Latents) -> tuple[Tensor, Tensor]:
        """Returns what the state's decoder gives, and the noise's."""
        state = self.state_decoder(self.state(latents))
        noise = self.noise_decoder(self.noise(latents))
        return self.mixer(state, noise) if self.mixer else (state, noise)

    def pictures(self, latents: Latents) -> tuple[Tensor, ...]:
        state, noise = self.decode(latents)
        if not self.settings.guide:
            return state + noise, state, noise
        on_black = state[..., :3] - 0.5
        mask = state[..., 3:].clamp(0, 1)
        return on_black + (1 - mask) * (noise + 0.5), on_black, noise


def load_guide(guide: str | None, setup: Setup) -> Adapter | None:
    """Returns the adapter that a guide names, if any, and refuses a guide without masks."""
    if guide == SIMULATOR and not setup.task.has_masks(setup.config):
        raise InputError(
            "This environment has no masks to guide with. Pass --masks module:function, or "
            "name an adapter as the guide."
        )
    if guide is None or guide == SIMULATOR:
        return None
    try:
        adapter = Adapter.load(guide, None, setup.device, setup.spec.task)
    except InputError as error:
        raise InputError(f"A guide is {SIMULATOR} or an adapter. {error}") from None
    if not adapter.has_mask:
        raise InputError(
            f"The adapter {guide} has no mask to guide with. Fit one on frames with masks, or "
            f"use --guide {SIMULATOR}."
        )
    return adapter


class Belief(FactoredLearner):
    Net = Net

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.adapter: Any = load_guide(settings.guide, setup)

    def model_loss(self, batch: Batch, latents: Latents) -> tuple[Tensor, Metrics]:
        settings = self.settings
        valid = batch["valid"]
        state, noise = self.net.decode(latents)
        if settings.guide:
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
        if not self.settings.guide:
            return super().record(obs, info)
        mask = self.adapter.outputs(obs).mask > 0.5 if self.adapter else info["mask"]
        return {"frames": obs, "masks": mask}

    def stored(self, episode: Columns) -> dict[str, Any]:
        columns = super().stored(episode)
        if self.adapter:
            frames = episode["frames"]
            chunks = (frames[i : i + FRAMES_AT_ONCE] for i in range(0, len(frames), FRAMES_AT_ONCE))
            columns["masks"] = np.concatenate([self.record(chunk, {})["masks"] for chunk in chunks])
        elif self.settings.guide:
            if "masks" not in episode:
                raise InputError("The stored episodes have no masks. Name an adapter as the guide.")
            columns["masks"] = episode["masks"]
        return columns

    @classmethod
    def env_options(cls, settings: Settings, setup: Setup) -> dict[str, Any]:
        load_guide(settings.guide, setup)  # so that a bad one is refused before the run starts
        return {"masks": True} if settings.guide == SIMULATOR else {}

    @classmethod
    def row_bytes(cls, settings: Settings, setup: Setup) -> int:
        assert setup.spec.size
        mask_bytes = setup.spec.size[0] ** 2 if settings.guide else 0
        return super().row_bytes(settings, setup) + mask_bytes


PRESETS = {
    "default": Settings(),
    "robodesk": Settings(),
    "large": Settings(deter=512, stoch=32),
    "small": Settings(**SMALL, deter=64, stoch=16, free_nats=0.0),
    "debug": Settings(**TINY, deter=8, stoch=3),
}
BELIEF = pixel_agent(Belief, PRESETS)
