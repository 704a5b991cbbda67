"""What every agent is told about its run."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from allweather.adapter.adapt import RestoreTransform
from allweather.adapter.runtime import Adapter
from allweather.compute.acceleration import Acceleration
from allweather.envs.task import EnvConfig, Task
from allweather.media.frames import Size
from allweather.rollout.interface import Actions, AgentView, Interface
from allweather.rollout.policy import PolicySpec
from allweather.wrappers.transform import Transform


@dataclass(frozen=True)
class Setup:
    """An agent's environment, and where it runs.

    Attributes:
        config: The environment that it learns in.
        spec: The frames that it learns from.
        episode_steps: The most agent steps that an episode has.
        interface: How it meets a task that is not ready for agents as it is.
        adapter: What repairs the frames before it sees them.
        folder: The run folder, which holds the results of finished stages.
    """

    task: Task
    config: EnvConfig
    spec: PolicySpec
    actions: Actions
    episode_steps: int
    interface: Interface | None = None
    adapter: Adapter | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    folder: Path = Path()
    acceleration: Acceleration = field(default_factory=Acceleration)

    @classmethod
    def of(
        cls,
        task: Task,
        config: EnvConfig,
        size: Size,
        action_repeat: int | None = None,
        adapter: Adapter | None = None,
        **others: Any,
    ) -> "Setup":
        """Fits a task to an agent that takes frames of `size`, or refuses it."""
        task, config = task.configure(config, size, action_repeat)
        interface = Interface.of(task.name, task.cameras, task.action_space, size)
        scene = "foreground" if adapter and adapter.output != "restored" else config.scene
        # A factory's name would have to be imported to mean anything.
        name = task.name if task.is_named else None
        spec = PolicySpec(name, size, scene, action_repeat=config.action_repeat)
        needed = None if task.agent_ready else interface
        steps = task.max_steps(config)
        return cls(task, config, spec, interface.actions, steps, needed, adapter, **others)

    def env_factory(self, **changes: Any) -> Callable[[], gym.Env]:
        """Returns what builds an environment, in a worker too. `changes` are to its config."""
        config = dataclasses.replace(self.config, **changes)
        make = functools.partial(self.task.make, config)
        if interface := self.interface:
            return lambda: AgentView(make(), interface, config.state)
        return make

    def transforms(self, trace: bool = False) -> list[Transform]:
        """What turns that environment's observations into the agent's frames, in the runner."""
        steps: list[Transform] = []
        if self.adapter:
            steps.append(RestoreTransform(self.adapter, self.task.cameras, trace=trace))
        if self.interface:
            steps.append(self.interface.transform)
        return steps
