"""The settings that the factored world models share."""

from dataclasses import dataclass
from typing import Any, Self

from allweather.agents.schedule import DEBUG, ModelSchedule
from allweather.agents.setup import Setup
from allweather.core.errors import InputError, check_int, check_range

SIDES = (32, 64, 96)


@dataclass(frozen=True)
class Settings(ModelSchedule):
    """A Gaussian world model with an actor-critic.

    Attributes:
        length: Steps in each sequence of a batch.
        depth: Channels of the first convolution. Each later one doubles them.
        embedding: Features that the encoder makes of a frame.
        width: Units in each hidden layer of the reward, the critic and the actor.
        actor_layers: Hidden layers of the actor.
        critic_layers: Hidden layers of the critic.
        image_weight: How much the image's likelihood counts.
        reward_weight: Likewise, the reward's.
        termination: Whether to learn where episodes end. None means only in your own environment.
        horizon: Steps that are imagined.
        model_rate: The world model's learning rate.
        actor_rate: The actor's.
        critic_rate: The critic's.
        discount: For each agent step.
        trace_decay: The λ of the returns.
        entropy_weight: The actor's bonus.
        first_deviation: The actor's deviation at the start, before its tanh.
        action_noise: The deviation of the noise that is added to actions in training.
    """

    batch_size: int | None = 50
    warmup_steps: int | None = None
    updates_per_step: float = 0.2
    length: int = 50
    depth: int = 32
    embedding: int = 1024
    width: int = 400
    actor_layers: int = 4
    critic_layers: int = 3
    image_weight: float = 1.0
    reward_weight: float = 1.0
    termination: bool | None = None
    horizon: int = 15
    model_rate: float = 6e-4
    actor_rate: float = 8e-5
    critic_rate: float = 8e-5
    discount: float = 0.99
    trace_decay: float = 0.95
    entropy_weight: float = 0.0
    first_deviation: float = 5.0
    action_noise: float = 0.3

    fractions = (*ModelSchedule.fractions, "trace_decay")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("length", self.length, 2)
        check_int("horizon", self.horizon, 2)
        check_range("first_deviation", self.first_deviation, 0.01, 100)

    def frame_size(self, usual: tuple[int, int]) -> tuple[int, int]:
        return usual if usual[0] == usual[1] in SIDES else (self.side, self.side)

    def published(self, setup: Setup) -> dict[str, Any]:
        return {
            "warmup_steps": 5000 // (setup.spec.action_repeat or 1),
            "termination": setup.task.may_terminate,
        }

    def for_task(self, setup: Setup) -> Self:
        assert setup.spec.size
        if setup.spec.size not in [(side, side) for side in SIDES]:
            raise InputError(
                f"This world model takes square frames of 32, 64 or 96 px; got {setup.spec.size}. "
                "Choose one with --size."
            )
        return super().for_task(setup)


ROBODESK: dict[str, Any] = {"eval_every": 5000}
"""What the `robodesk` presets share. The frames are the task's own, of 96 px."""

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
    "first_deviation": 1.0,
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
