"""The settings of DreamerV3."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from annotated_types import Ge, Interval

from allweather.agents.base import PresetFrames
from allweather.agents.blocks.aids import MomentEncoder
from allweather.agents.dreamerv3.layers import BLOCKS, Encoder
from allweather.agents.schedule import DEBUG, Magnitude, ModelSchedule, Sizes
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.core.errors import InputError, check_int
from allweather.media.frames import Size


@dataclass(frozen=True)
class Settings(ModelSchedule):
    """DreamerV3. Its train ratio is updates_per_step × batch_size × length.

    Attributes:
        deter: The size of h, a multiple of 8.
        latents: Categorical variables in z.
        classes: Classes of each.
        channels: Channels of each stage of the encoder. The last is a multiple of 8.
        strided: Stages are 4×4 convolutions of stride 2, which cost far less than the published
            5×5 ones with pooling.
        first_grey: The level in (0, 1) that the decoder starts by drawing.
        layers: Hidden layers of the actor and of the critic.
        rate: The learning rate.
        actor_share: The actor's learning rate, as a share of that.
        rate_warmup: Updates over which they rise from 0.
        free_nats: The KL of a step that costs nothing.
    """

    env_steps: Count | None = 1_100_000
    batch_size: Count | None = 16
    replay_rows: Count | None = 5_000_000
    updates_per_step: Magnitude = 0.5
    length: Annotated[int, Ge(2)] = 64
    deter: Count = 2048
    latents: Count = 32
    classes: Count = 16
    width: Count = 256
    channels: Sizes = (32, 48, 64, 64)
    strided: bool = False
    first_grey: Annotated[float, Interval(ge=0.01, le=0.99)] = 0.5
    layers: Count = 3
    horizon: Count = 15
    rate: Share = 4e-5
    actor_share: Magnitude = 1.0
    rate_warmup: Natural = 1000
    discount: Share = 1 - 1 / 333
    entropy_weight: Magnitude = 3e-4
    free_nats: Magnitude = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.replay_rows is not None:
            check_int("replay_rows", self.replay_rows, 2 * self.length + 2)
        if self.deter % BLOCKS or self.channels[-1] % BLOCKS:
            raise InputError(
                f"deter and the last of channels must be multiples of {BLOCKS}; got {self.deter} "
                f"and {self.channels[-1]}."
            )

    @property
    def min_side(self) -> int:
        return 2 ** len(self.channels) + 1

    def make_encoder(self, size: Size) -> Encoder | MomentEncoder:
        """Builds the published encoder, or the aid."""
        return MomentEncoder(size, self.moments) if self.moments else Encoder(self, size)

    def published(self, setup: Setup) -> dict[str, Any]:
        return {"batch_size": 16, "warmup_steps": (self.batch_size or 16) * self.length}


def _sized(depth: int, deter: int) -> Settings:
    channels = tuple(depth * factor for factor in (2, 3, 4, 4))
    return Settings(deter=deter, classes=depth, width=16 * depth, channels=channels)


DEPTHS = {"1m": 4, "12m": 16, "25m": 24, "50m": 32, "100m": 48, "200m": 64, "400m": 96}
FRAMES = {"aco-moe": PresetFrames(84), "robodesk": PresetFrames(96)}
PRESETS = {
    "default": Settings(),
    **{name: _sized(depth, 128 * depth) for name, depth in DEPTHS.items()},
    "aco-moe": replace(_sized(32, 1024), env_steps=1_000_000),
    "robodesk": Settings(env_steps=1_000_000, eval_every=5000),
    "small": Settings(
        env_steps=120_000,
        envs=16,
        least_repeat=2,
        warmup_steps=6000,
        model_only_updates=1200,
        updates_per_step=0.1,
        length=8,
        deter=128,
        classes=8,
        width=128,
        moments=1,
        channels=(8, 8),
        strided=True,
        first_grey=0.12,
        layers=2,
        horizon=6,
        rate=1.5e-3,
        actor_share=0.3,
        rate_warmup=50,
        discount=0.85,
        entropy_weight=3e-3,
        reward_weight=10.0,
    ),
    "debug": Settings(
        **DEBUG,
        length=6,
        deter=16,
        latents=4,
        classes=4,
        width=16,
        channels=(4, 4, 8),
        layers=1,
        horizon=3,
        rate_warmup=2,
    ),
}
