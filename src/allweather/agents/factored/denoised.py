"""Denoised MDP (Wang et al. 2022): x is controlled, y is not, and z has no part in the reward."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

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
from allweather.agents.factored.model import Cell, Latent, Latents, OneDecoderModel, features
from allweather.agents.pixel import pixel_agent
from allweather.agents.schedule import Magnitude, Sizes
from allweather.agents.setup import Setup
from allweather.core.bounds import Count
from allweather.core.errors import InputError
from allweather.media.frames import Size
from allweather.rollout.interface import Actions


@dataclass(frozen=True)
class Settings(FactoredSettings):
    """Denoised MDP.

    Attributes:
        deter: The size of h in x and in y. A third number adds z.
        stoch: The size of s in each.
        z_reads_y: Whether y drives z, as x does.
        alpha: The weight of all KLs. None means 1, or 2 at 96 px.
        beta: A further weight on those of y and z. A smaller one strips more from x. None means
            the published one for the suite.
        posterior_width: Units in the joint posterior of x and y. None means as many as their h.
        free_nats: The KL of a step of x that costs nothing.
    """

    glorot: bool = False
    deter: Sizes = (120, 120)
    stoch: Sizes = (20, 20)
    z_reads_y: bool = True
    alpha: Magnitude | None = None
    beta: Magnitude | None = None
    posterior_width: Count | None = None
    free_nats: Magnitude = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= len(self.deter) == len(self.stoch) <= 3:
            raise InputError(
                f"Give two sizes each for deter and stoch, or three each to add z; got "
                f"{self.deter} and {self.stoch}."
            )

    def published(self, setup: Setup) -> dict[str, Any]:
        return super().published(setup) | {
            "alpha": 2.0 if setup.spec.size == (96, 96) else 1.0,
            "beta": published_beta(setup),
            "posterior_width": sum(self.deter[:2]),
        }


class Net(OneDecoderModel):
    signal = ("x",)
    controlled = ("x",)

    def __init__(self, settings: Any, size: Size, actions: Actions) -> None:
        (hx, sx), (hy, sy), *third = zip(settings.deter, settings.stoch, strict=True)
        hz, sz = third[0] if third else (0, 0)
        cells = {"x": Cell(hx, sx, sx + actions.size), "y": Cell(hy, sy, sy)}
        if third:
            drive = sz + actions.size + hx + sx + (hy + sy) * settings.z_reads_y
            cells["z"] = Cell(hz, sz, drive, input_layers=2)
        super().__init__(settings, size, actions, **cells)
        e = settings.embedding
        self.posterior = Mlp(hx + hy + e + hz + sz, settings.posterior_width, 1, 2 * (sx + sy))
        self.z_posterior = Mlp(hx + sx + hy + sy + hz + e, hz, 1, 2 * sz) if third else None
        self.x_reward = self.new_head(hx + sx)
        self.y_reward = self.new_head(hy + sy)

    def advance(self, name: str, last: Latents, action: Tensor, now: Latents) -> Tensor:
        if name == "z":
            parents = features(now, "xy" if self.settings.z_reads_y else "x")
            return self.blocks[name](last[name].h, last[name].s, action, parents)
        return super().advance(name, last, action, now)

    def infer(self, last: Latents, action: Tensor, embedding: Tensor) -> Latents:
        hx, hy = (self.advance(name, last, action, {}) for name in "xy")
        earlier_z = [features(last, "z")] if self.z_posterior else []
        outputs = self.posterior(hx, hy, embedding, *earlier_z)
        qx, qy = outputs.split([2 * size for size in self.settings.stoch[:2]], dim=-1)
        now = {"x": Latent.sample(hx, qx), "y": Latent.sample(hy, qy)}
        if self.z_posterior:
            hz = self.advance("z", last, action, now)
            now["z"] = Latent.sample(hz, self.z_posterior(features(now, "xy"), hz, embedding))
        return now

    def reward(self, state: Tensor, action: Tensor, last_state: Tensor) -> Tensor:
        return self.x_reward(state)[..., 0]


class DenoisedMdp(FactoredLearner):
    Net = Net

    def model_loss(self, batch: Batch, latents: Latents) -> tuple[Tensor, Metrics]:
        settings = self.settings
        valid = batch["valid"]
        image = self.image_loss(self.net.decode(latents), batch)
        from_y = self.net.y_reward(features(latents, "y")[:, 1:])[..., 0]
        reward = self.reward_loss(self.predict_rewards(latents, batch) + from_y, batch)
        state_kl, *others = (self.divergence(name, latents) for name in self.net.blocks)
        noise_kl = masked_mean(sum(others[1:], others[0]), valid)
        free_state_kl = masked_mean(state_kl.clamp(min=settings.free_nats), valid)
        bound = free_state_kl + settings.beta * noise_kl
        loss = settings.image_weight * image + settings.reward_weight * reward
        kls = {"state_kl": masked_mean(state_kl, valid), "noise_kl": noise_kl}
        return loss + settings.alpha * bound, {"image_loss": image, "reward_loss": reward, **kls}


PRESETS = {
    "default": Settings(),
    "xyz": Settings(deter=(120, 70, 70), stoch=(20, 10, 10), z_reads_y=False),
    "robodesk": Settings(eval_every=5000, alpha=2.0, beta=0.125),
    "large": Settings(deter=(512, 512), stoch=(32, 32)),
    # At a beta of 0.25, y absorbs the dot of toy-dot.
    "small": Settings(**SMALL, deter=(64, 64), stoch=(16, 16), free_nats=0.0, beta=1.0),
    "debug": Settings(**TINY, deter=(8, 6), stoch=(3, 2)),
}
DENOISED_MDP = pixel_agent(DenoisedMdp, PRESETS)
