"""The settings that all agents which learn from pixels share."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from annotated_types import Ge, Interval, MinLen

from allweather.agents.base import AgentSettings
from allweather.agents.blocks.aids import CentredConvStack
from allweather.agents.blocks.layers import ConvStack
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.core.errors import InputError
from allweather.envs.task import Task
from allweather.media.frames import Size

EnvCount = Annotated[int, Interval(ge=1, le=64)]
Magnitude = Annotated[float, Interval(ge=0, le=1e9)]
Sizes = Annotated[tuple[Count, ...], MinLen(1)]

DEBUG: dict[str, Any] = {
    "env_steps": 240,
    "episode_steps": 20,
    "batch_size": 4,
    "warmup_steps": 40,
    "first_updates": 2,
    "updates_per_step": 0.2,
    "log_every": 40,
    "eval_every": 120,
    "eval_episodes": 2,
}
"""What the `debug` presets share."""

STACK_DEBUG: dict[str, Any] = dict(DEBUG, channels=4, kernels=(4, 3), strides=(4, 2), width=16)
STACK_SMALL: dict[str, Any] = {
    "envs": 4,
    "eval_every": 2000,
    "centre": True,
    "channels": 16,
    "kernels": (4, 3, 3),
    "strides": (2, 2, 1),
    "discount": 0.9,
}


@dataclass(frozen=True)
class Schedule(AgentSettings):
    """When an agent acts, learns and is evaluated.

    A setting is held to the bounds beside its type, such as `Annotated[float, Ge(0)]`, if any.

    Attributes:
        env_steps: The budget. None means the published one for the task.
        envs: Episodes that run at once, up to 64.
        episode_steps: Where episodes are cut off, in agent steps. None means the task's limit.
        batch_size: Windows of the replay in an update. None means the published number.
        replay_rows: Steps that the replay holds. None means the published number.
        warmup_steps: Agent steps before the first update. None means the published number.
        first_updates: Updates that are made at once after those. None means as many as they.
        updates_per_step: Updates for each agent step after those.
        log_every: Env steps between rows of metrics.jsonl, which fall at the ends of episodes.
        eval_every: Env steps between evaluations, or 0 for none.
        eval_episodes: Episodes in each.
    """

    env_steps: Count | None = 1_000_000
    envs: EnvCount = 1
    episode_steps: Count | None = None
    batch_size: Count | None = 256
    replay_rows: Count | None = 1_000_000
    warmup_steps: Natural | None = 1000
    first_updates: Natural | None = 0
    updates_per_step: Magnitude = 1.0
    log_every: Count = 1000
    eval_every: Natural = 10_000
    eval_episodes: EnvCount = 10

    # The published side of a frame.
    side: ClassVar[int] = 64

    @property
    def min_side(self) -> int:
        """The smallest side that the networks can take."""
        return 8

    def frame_size(self, task_size: Size, side: int | None = None) -> Size:
        """The published size, or the task's where that is smaller and will do."""
        side = side or self.side
        fits = self.min_side <= min(task_size) and max(task_size) <= side
        return task_size if fits else (max(side, self.min_side),) * 2

    def published(self, setup: Setup) -> dict[str, Any]:
        """The values that depend on the task, for the settings that are None."""
        return {}

    def for_task(self, setup: Setup) -> Self:
        assert setup.spec.size
        if min(setup.spec.size) < self.min_side:
            raise InputError(
                f"These networks need frames of at least {self.min_side} px a side; got "
                f"{setup.spec.size}. Raise --size, or use the preset small."
            )
        limit = min(self.episode_steps or math.inf, setup.episode_steps)
        cut = dataclasses.replace(setup, episode_steps=int(limit))
        defaults = vars(Schedule()) | self.published(cut)
        values: dict[str, Any] = {
            k: defaults.get(k) if v is None else v for k, v in vars(self).items()
        }
        if self.first_updates is None:
            values["first_updates"] = values["warmup_steps"]
        values["episode_steps"] = cut.episode_steps
        return dataclasses.replace(self, **values)


@dataclass(frozen=True)
class StackSchedule(Schedule):
    """An actor-critic on stacked frames.

    Attributes:
        stack: Frames that the agent looks at.
        shift: The largest random shift of a stack, in pixels.
        channels: Channels of each convolution.
        kernels: The side of each convolution's kernel.
        strides: The stride of each.
        centre: Subtracts each frame's mean colour, and except on SAC starts the
            convolutions orthogonal. It is not published, and lets an encoder find small objects on
            a plain ground far sooner.
        width: Units in each hidden layer.
        rate: The learning rate.
        discount: For each agent step.
        tau: How far the target critics move at a time.
    """

    stack: Count = 3
    shift: Natural = 4
    channels: Count = 32
    kernels: Sizes = (3, 3, 3, 3)
    strides: Sizes = (2, 1, 1, 1)
    centre: bool = False
    width: Count = 1024
    rate: Share | None = None
    discount: Share = 0.99
    tau: Share = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.kernels) != len(self.strides):
            raise InputError(
                f"Give as many strides as kernels; got {self.strides} for {self.kernels}."
            )

    @property
    def min_side(self) -> int:
        side = 2  # with one cell left, oneDNN's gradients are wrong
        for kernel, stride in zip(self.kernels[::-1], self.strides[::-1], strict=True):
            side = (side - 1) * stride + kernel
        return side

    def make_encoder(self, size: Size, last_relu: bool = False) -> ConvStack:
        """Builds the published encoder, or the aid."""
        encoder = CentredConvStack if self.centre else ConvStack
        shapes = zip(self.kernels, self.strides, strict=True)
        return encoder(size, 3 * self.stack, self.channels, shapes, last_relu)


@dataclass(frozen=True)
class ModelSchedule(Schedule):
    """A world model with an actor-critic. The last three settings are aids, and not published.

    Attributes:
        length: Steps in each sequence of a batch.
        width: Units in each hidden layer.
        reward_weight: How much the reward's loss counts.
        horizon: Steps that are imagined.
        discount: For each agent step.
        return_lambda: The λ of the returns.
        entropy_weight: The actor's bonus.
        model_only_updates: Updates at the start that train the world model alone.
        moments: Above 0, the encoder is one convolution and its spatial moments up to this order.
        least_repeat: The action repeat on a task that has a lower one, unless one is named.
    """

    warmup_steps: Natural | None = None
    length: Annotated[int, Ge(2)] = 50
    width: Count = 400
    reward_weight: Magnitude = 1.0
    horizon: Annotated[int, Ge(2)] = 15
    discount: Share = 0.99
    return_lambda: Share = 0.95
    entropy_weight: Magnitude = 0.0
    model_only_updates: Natural = 0
    moments: Annotated[int, Interval(ge=0, le=12)] = 0
    least_repeat: Count = 1

    def repeat(self, task: Task) -> int | None:
        return max(task.action_repeat or 1, self.least_repeat)
