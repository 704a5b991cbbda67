"""The environment that an agent trains in: a task or a user's own, under a suite and an adapter."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from allweather.adapter.runtime import Adapter
from allweather.agents.base import AgentSettings, Setup
from allweather.core.errors import InputError
from allweather.corruptions.backgrounds import Clips
from allweather.corruptions.suites import Suite
from allweather.envs.external.task import OwnTask
from allweather.envs.simulator import Scene
from allweather.envs.speed import describe_rendering
from allweather.envs.tasks import make, make_state_env
from allweather.media.frames import Size, check_size
from allweather.rollout.interface import Actions, AgentView, Interface
from allweather.rollout.policy import PolicySpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class World:
    """What builds an agent's environments. It can be sent to a worker process.

    Attributes:
        task: A registered task's name, or the user's own.
        suite: What corrupts the frames.
        scene: What the camera shows.
        clips: The training backgrounds, if the suite shows any.
        fixed_pixels: Whether the operators keep their figures for 84 px.
        adapter: What repairs the frames before the agent sees them.
        size: (H, W) of the agent's frames.
        repeat: Env steps to an agent step.
        interface: For a user's environment, how it meets the agent.
    """

    task: str | OwnTask
    suite: Suite
    scene: Scene
    clips: Clips | None
    fixed_pixels: bool
    adapter: Adapter | None
    size: Size | None
    repeat: int | None
    interface: Interface | None = None

    def settled(self, settings: AgentSettings) -> "World":
        """Fills in what the user left to the agent and the task, and refuses what none can take."""
        size = self.size or (check_size(self.suite.size) if self.suite.size else None)
        if isinstance(self.task, str):
            with make_state_env(self.task) as env:
                size = size or settings.frame_size(env.simulator.size)
                repeat = settings.repeat(self.task, env.action_repeat)
            repeat = repeat if self.repeat is None else self.repeat
            return dataclasses.replace(self, size=size, repeat=repeat)

        task, survey = self.task, self.task.survey
        if self.scene != "full" or self.repeat not in (None, 1):
            raise InputError(
                f"{task.name} has only the scene that it draws, and one step to an action. Leave "
                "`scene` and `action_repeat` out; a factory can apply a wrapper that repeats."
            )
        size = size or settings.frame_size(task.frame_size)
        if survey.rendered:
            task = task.sized(None, size)
        interface = Interface.of(task.name, task.survey.cameras, survey.action_space, size)
        if interface.camera.name:
            log.info("The agent sees the camera %s, and nothing else.", interface.camera.name)
        if survey.limit is None:
            log.warning(
                "%s has no time limit, so episodes end after %d.", task.name, task.max_steps
            )
        return dataclasses.replace(self, task=task, size=size, repeat=1, interface=interface)

    def make_env(self, **options: Any) -> gym.Env:
        """Builds an environment. `options` are for `allweather.make`."""
        if isinstance(self.task, OwnTask):
            assert self.interface
            env = self.task.make(
                self.suite, self.clips, self.fixed_pixels, options.get("masks", False)
            )
            return AgentView(env, self.interface, self.adapter, options.get("state", False))
        options |= {"backgrounds": self.clips, "fixed_pixels": self.fixed_pixels}
        env = make(self.task, self.suite, self.scene, self.size, self.repeat, **options)
        if self.adapter:
            return gym.wrappers.TransformObservation(env, self.adapter, env.observation_space)
        return env

    def survey(self) -> tuple[Setup, dict[str, Any]]:
        """Takes a step. Returns what the agent is told, and the facts of the renderer."""
        cut_out = self.adapter and self.adapter.output != "restored"
        scene: Scene = "foreground" if cut_out else self.scene
        with self.make_env() as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            env.step(env.action_space.sample())
            rendering = {} if isinstance(self.task, OwnTask) else describe_rendering(env)
        if isinstance(self.task, OwnTask):
            assert self.interface
            # A factory's name would have to be imported to mean anything.
            spec = PolicySpec(None if self.task.factory else self.task.name, self.size, scene)
            actions, steps = self.interface.actions, self.task.max_steps
            masks = self.task.masker is not None
            own = Setup(spec, actions, steps, self.make_env, own=True, has_masks=masks)
            return dataclasses.replace(own, suite=self.suite.name), rendering
        spec = PolicySpec(self.task, self.size, scene, action_repeat=self.repeat)
        actions = Actions(env.get_wrapper_attr("simulator").action_size)
        steps = env.get_wrapper_attr("max_agent_steps")
        return Setup(spec, actions, steps, self.make_env, suite=self.suite.name), rendering
