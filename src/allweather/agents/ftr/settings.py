"""The settings of `ftr`."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from annotated_types import Interval

from allweather.agents.base import AgentSettings
from allweather.agents.ftr import plugins
from allweather.agents.schedule import EnvCount, Magnitude
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.core.errors import InputError
from allweather.envs.task import Task
from allweather.media.frames import Size

SIDE = 84
PUBLISHED_STEPS = 200_000  # agent steps
BASE_STEPS = 500_000


@dataclass(frozen=True)
class Settings(AgentSettings):
    """A frozen DrQ-v2 that knows the foreground on black, behind a learnt choice of segments.

    Attributes:
        env_steps: The selector's budget. None means the published 200,000 agent steps.
        base: A run of drqv2 on the foreground scene, or its policy file. Without one, it is
            trained first.
        base_preset: The preset that it is then trained with.
        base_env_steps: Its budget. None means 500,000 agent steps, or that of a smaller preset.
        segmenter: sam2, colour, or your own: a function, module:function or a registered name.
        labeller: oracle, which reads the simulator's mask; none; or your own, as a callable or as
            module:function.
        label_flips: The chance that a label is turned over.
        points: SAM 2 is prompted with so many points along each side. None means the published
            number: 16 on finger and cartpole, and otherwise 8.
        areas: The least and the most pixels of a segment. None means the published ones, in
            proportion to the frame.
        segments: How many are kept to choose from.
        interval: Agent steps from one selection to the next.
        channels: Channels of the selector's convolutions.
        width: The length of its embeddings.
        rate: Its learning rate, on labels and in PPO.
        label_steps: Agent steps in which segments are labelled. PPO takes over in as many again.
        labels_kept: The most labelled frames that are remembered.
        decisions: Selections in a batch of PPO.
        minibatch: Selections in an update.
        epochs: Passes over a batch.
        discount: For each selection.
        return_lambda: The λ of the advantages.
        choice_noise: The deviation of the selector's action in training.
        action_noise: That of the frozen policy's.
        envs: Episodes that run at once, up to 64.
        episode_steps: Where episodes are cut off, in agent steps. None means the task's limit.
        eval_every: Env steps between evaluations, or 0 for none.
        eval_episodes: Episodes in each.
    """

    env_steps: Count | None = None
    base: str | None = None
    base_preset: Literal["default", "small", "debug"] = "default"
    base_env_steps: Count | None = None
    segmenter: str = "sam2"
    labeller: str = "oracle"
    label_flips: Share = 0.0
    points: Annotated[int, Interval(ge=1, le=64)] | None = None
    areas: tuple[Count, Count] | None = None
    segments: Annotated[int, Interval(ge=1, le=64)] = 9
    interval: Count = 20
    channels: Count = 32
    width: Count = 128
    rate: Share = 3e-4
    label_steps: Natural = 5000
    labels_kept: Count = 512
    decisions: Count = 128
    minibatch: Count = 32
    epochs: Count = 10
    discount: Share = 0.5
    return_lambda: Share = 0.95
    choice_noise: Annotated[float, Interval(ge=0.001, le=1)] = 0.1
    action_noise: Magnitude = 0.05
    envs: EnvCount = 1
    episode_steps: Count | None = None
    eval_every: Natural = 0
    eval_episodes: EnvCount = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base is not None:
            object.__setattr__(self, "base", str(self.base))
        for role in ("segmenter", "labeller"):
            object.__setattr__(self, role, plugins.name_of(role, getattr(self, role)))
        if self.areas and self.areas[0] > self.areas[1]:
            raise InputError(f"areas is the least and then the most pixels; got {self.areas}.")

    def frame_size(self, task_size: Size, side: int | None = None) -> Size:
        return task_size if max(task_size) <= SIDE else (SIDE, SIDE)

    def repeat(self, task: Task) -> int | None:
        if task.family != "dm_control":
            return task.action_repeat
        return 2 if task.name.startswith("finger-") else 4

    def for_task(self, setup: Setup) -> Self:
        assert setup.spec.size
        is_thin = setup.task.name.startswith(("finger-", "cartpole-"))
        scale = setup.spec.size[0] * setup.spec.size[1] / SIDE**2
        published: dict[str, Any] = {
            "env_steps": PUBLISHED_STEPS * (setup.spec.action_repeat or 1),
            "points": 16 if is_thin else 8,
            "areas": tuple(max(round(n * scale), 1) for n in (100, 300 if is_thin else 2000)),
        }
        unset = {name: value for name, value in published.items() if getattr(self, name) is None}
        steps = min(self.episode_steps or setup.episode_steps, setup.episode_steps)
        return dataclasses.replace(self, **unset, episode_steps=steps)

    def user_code(self) -> dict[str, Any]:
        chosen = {"segmenter": self.segmenter, "labeller": self.labeller}
        return {
            f"the {role}": plugins.find(role, name, trusted=True)
            for role, name in chosen.items()
            if name not in plugins.SHIPPED[role]
        }


PRESETS = {
    "default": Settings(),
    "small": Settings(
        env_steps=6000,
        base_preset="small",
        segmenter="colour",
        areas=(6, 60),
        interval=10,
        channels=16,
        width=32,
        rate=1e-3,
        label_steps=2000,
        labels_kept=192,
        envs=4,
        eval_every=2000,
    ),
    "debug": Settings(
        env_steps=160,
        base_preset="debug",
        segmenter="colour",
        segments=3,
        interval=5,
        channels=4,
        width=8,
        label_steps=60,
        labels_kept=8,
        decisions=8,
        minibatch=4,
        epochs=2,
        episode_steps=20,
    ),
}
