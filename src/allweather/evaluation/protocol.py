"""What an evaluation runs: its conditions, and the episodes that they share."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym

from allweather.adapter.runtime import Adapter
from allweather.adapter.transform import RestoreTransform
from allweather.core.seeds import episode_seed
from allweather.corruptions.backgrounds import Clips
from allweather.corruptions.scenes import Video
from allweather.corruptions.suites import get_suite
from allweather.envs.external.task import OwnTask
from allweather.envs.options import OPTIONS, base_name
from allweather.envs.simulator import RenderMode, Scene
from allweather.envs.tasks import make, make_state_env, plays_clips
from allweather.media.frames import Size
from allweather.rollout.policy import Policy, RandomPolicy
from allweather.rollout.runner import Episode, Record, run_episodes
from allweather.wrappers.cameras import Camera

FORMAT = 1


class Condition(NamedTuple):
    """A suite on a scene, without or with the adapter. In the `baseline`, a random policy acts."""

    suite: str
    adapted: bool
    scene: Scene
    baseline: bool = False


BASELINE = Condition("clean", False, "full", baseline=True)


@dataclass(frozen=True)
class Protocol:
    """A policy and an adapter that have been checked against a task.

    Attributes:
        task: The task's name.
        policy: What is scored.
        adapter: What stands in front of it, with the output that the policy needs.
        bare_scene: The scene of the episodes without the adapter.
        adapted_scene: The scene of those with it.
        size: (H, W) of the frames, or None for the task's own.
        render: The render mode.
        fixed_pixels: Whether the operators keep their figures for 84 px.
        clips: The backgrounds, if a suite shows any.
        seed: Episode i has the same start and corruption in every condition.
        doubts: How the policy or the adapter is used outside what it was made for.
        own: The user's own environment, or None for a registered task.
    """

    task: str
    policy: Policy
    adapter: Adapter | None
    bare_scene: Scene
    adapted_scene: Scene
    size: Size | None
    render: RenderMode
    fixed_pixels: bool
    clips: Clips | None
    seed: int
    doubts: tuple[str, ...]
    own: OwnTask | None = None

    @property
    def camera(self) -> Camera | None:
        """The camera that is filmed, where the observation is not simply a frame."""
        return self.own.survey.cameras[0] if self.own else None

    @property
    def needs_baseline(self) -> bool:
        """Whether returns count from a random policy's, as they may be far from 0 by chance."""
        return self.own is not None or base_name(self.task) in OPTIONS

    def condition(self, suite: str, adapted: bool = False) -> Condition:
        """A suite on its scene. Colour and video suites always start from the full one."""
        scene = self.adapted_scene if adapted else self.bare_scene
        return Condition(suite, adapted, "full" if get_suite(suite).scene else scene)

    def conditions(self, suites: Sequence[str]) -> list[Condition]:
        """Lists each suite without and with the adapter. Clean comes first, asked for or not.

        Beside a suite that changes the scene stands the bare policy on the clean full scene,
        since a policy made for the foreground suffers from that alone.
        """
        sides = (False, True) if self.adapter else (False,)
        clean = [self.condition("clean", adapted) for adapted in sides]
        if any(get_suite(suite).scene for suite in suites):
            clean.append(Condition("clean", False, "full"))
        others = [self.condition(suite, adapted) for suite in suites for adapted in sides]
        return list(dict.fromkeys(clean + others))

    def suite_hash(self, suite: str) -> str:
        """Identifies the suite as it is applied here."""
        clips = self._clips(suite)
        return get_suite(suite).hash(self.fixed_pixels, clips.hash if clips else None)

    def make_env(self, condition: Condition) -> gym.Env:
        """Builds an environment of the condition. The adapter is not in it: it runs on batches."""
        suite = dataclasses.replace(get_suite(condition.suite), size=None)  # all share one size
        if self.own and condition.baseline:
            return self.own.make_blind()
        if condition.baseline:
            return make_state_env(self.task, self.policy.spec.action_repeat, self._clips("clean"))
        if self.own:
            return self.own.make(suite, self._clips(condition.suite), self.fixed_pixels)
        return make(
            self.task,
            suite,
            condition.scene,
            self.size,
            self.policy.spec.action_repeat,
            self.render,
            backgrounds=self._clips(condition.suite),
            fixed_pixels=self.fixed_pixels,
        )

    def _clips(self, suite: str) -> Clips | None:
        shown = isinstance(get_suite(suite).scene, Video) or plays_clips(self.task)
        return self.clips if shown else None

    def run(
        self,
        condition: Condition,
        episodes: Sequence[int],
        record: Record | None = None,
        max_steps: int | None = None,
        on_step: Callable[[int], None] | None = None,
    ) -> Iterator[Episode]:
        """Runs the numbered episodes as one batch, and yields each as it ends."""
        with contextlib.ExitStack() as closing:
            envs = [closing.enter_context(self.make_env(condition)) for _ in episodes]
            yield from run_episodes(
                envs,
                [episode_seed(self.seed, "evaluate", number) for number in episodes],
                RandomPolicy(envs[0].action_space) if condition.baseline else self.policy,
                transforms=[RestoreTransform(self.adapter, envs[0].transform.cameras)]
                if condition.adapted
                else [],
                record=record,
                max_steps=max_steps,
                on_step=on_step,
            )

    def row(self, condition: Condition, number: int, episode: Episode) -> dict[str, Any]:
        """Describes a finished episode, with all that tells it from another run's."""
        adapter = self.adapter if condition.adapted else None
        clips = self._clips(condition.suite)
        row = {
            "format": FORMAT,
            "task": self.task,
            "suite": condition.suite,
            "scene": condition.scene,
            "policy": self.policy.name,
            "adapter": adapter and adapter.name,
            "seed": self.seed,
            "episode": number,
            "return": episode.total_reward,
            "length": episode.length,
            "env_seed": episode.seed,
            "suite_hash": self.suite_hash(condition.suite),
            "suite_version": get_suite(condition.suite).version,
            "backgrounds": clips and clips.source,
            "split": clips and clips.split,
            "clip": episode.info.get("clip"),
            "policy_hash": self.policy.hash,
            "adapter_hash": adapter and adapter.hash,
            "adapter_output": adapter and adapter.output,
            "training_seed": self.policy.training_seed,
            "render": None if self.own else self.render,
        }
        if self.own:
            row |= self.own.describe() | {"success": episode.success, "baseline": False}
        elif episode.success is not None:
            row |= {"success": episode.success}
        if condition.baseline:
            row |= {"policy": "random", "policy_hash": "random", "training_seed": None}
            row |= {"baseline": True}
        return row
