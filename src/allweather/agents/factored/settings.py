"""The settings that the factored world models share."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from annotated_types import Interval

from allweather.agents.blocks.aids import CentroidEncoder
from allweather.agents.factored.layers import Convolutions, Encoder
from allweather.agents.schedule import DEBUG, Magnitude, ModelSchedule
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Share
from allweather.core.errors import InputError
from allweather.media.frames import Size

SIDES = (32, 64, 96)


@dataclass(frozen=True)
class Settings(ModelSchedule):
    """A Gaussian world model with an actor-critic.

    Attributes:
        depth: Channels of the first convolution. Each later one doubles them.
        embedding: Features that the encoder makes of a frame.
        actor_layers: Hidden layers of the actor.
        critic_layers: Hidden layers of the critic.
        image_weight: How much the image's likelihood counts.
        termination: Whether to learn where episodes end. None means only in your own environment.
        model_rate: The world model's learning rate.
        actor_rate: The actor's.
        critic_rate: The critic's.
        init_std: The actor's deviation at the start, before its tanh.
        action_noise: The deviation of the noise that is added to actions in training.
    """

    batch_size: Count | None = 50
    updates_per_step: Magnitude = 0.2
    depth: Count = 32
    embedding: Count = 1024
    actor_layers: Count = 4
    critic_layers: Count = 3
    image_weight: Magnitude = 1.0
    termination: bool | None = None
    model_rate: Share = 6e-4
    actor_rate: Share = 8e-5
    critic_rate: Share = 8e-5
    init_std: Annotated[float, Interval(ge=0.01, le=100)] = 5.0
    action_noise: Magnitude = 0.3

    def frame_size(self, task_size: Size, side: int | None = None) -> Size:
        return task_size if task_size[0] == task_size[1] in SIDES else (self.side, self.side)

    def make_encoder(self, size: Size) -> Encoder:
        """Builds the published encoder, or the aid."""
        if self.moments:
            return Encoder(CentroidEncoder(size, self.moments), self.embedding)
        return Encoder(Convolutions(size[0], self.depth), self.embedding)

    def published(self, setup: Setup) -> dict[str, Any]:
        return {
            "warmup_steps": 5000 // (setup.spec.action_repeat or 1),
            "termination": setup.task.may_terminate,
        }

    def for_task(self, setup: Setup) -> Self:
        if setup.spec.size not in [(side, side) for side in SIDES]:
            raise InputError(
                f"This world model takes square frames of 32, 64 or 96 px; got {setup.spec.size}. "
                "Choose one with --size."
            )
        return super().for_task(setup)


SMALL: dict[str, Any] = {
    "env_steps": 44_000,
    "envs": 16,
    "least_repeat": 2,
    "batch_size": 16,
    "warmup_steps": 6000,
    "first_updates": 400,
    "model_only_updates": 700,
    "updates_per_step": 0.1,
    "eval_every": 4000,
    "length": 6,
    "moments": 1,
    "depth": 8,
    "embedding": 64,
    "width": 96,
    "actor_layers": 2,
    "critic_layers": 2,
    "image_weight": 8.0,
    "reward_weight": 500.0,
    "horizon": 6,
    "model_rate": 2e-3,
    "actor_rate": 3e-4,
    "critic_rate": 1e-3,
    "discount": 0.85,
    "entropy_weight": 0.05,
    "init_std": 1.0,
}
"""What the `small` presets share."""

TINY: dict[str, Any] = DEBUG | {
    "length": 4,
    "depth": 2,
    "embedding": 8,
    "width": 8,
    "actor_layers": 1,
    "critic_layers": 1,
    "horizon": 3,
}
"""What the `debug` presets share."""
