"""What an evaluation runs: its conditions, and the episodes that they share."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import gymnasium as gym

from allweather.adapter.adapt import adapter_doubts
from allweather.adapter.runtime import Adapter, Output
from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath
from allweather.core.frames import Size, check_size
from allweather.core.seeds import episode_seed
from allweather.corruptions.backgrounds import Clips, clips_for
from allweather.corruptions.scenes import Video
from allweather.corruptions.suites import get_suite
from allweather.envs.cameras import Camera
from allweather.envs.own import OwnTask, TaskSource, name_of, resolve_task
from allweather.envs.simulator import RenderMode, Scene
from allweather.envs.tasks import make
from allweather.evaluation.repair import BatchRepair
from allweather.evaluation.statistics import Metric
from allweather.policies.load import PolicySource, load_policy
from allweather.rollout.policy import Policy, RandomPolicy
from allweather.rollout.runner import Episode, Record, See, run_episodes

log = logging.getLogger(__name__)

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
        return self.clips if isinstance(get_suite(suite).scene, Video) else None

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
                see=self._see(condition, len(envs)),
                record=record,
                max_steps=max_steps,
                on_step=on_step,
            )

    def _see(self, condition: Condition, members: int) -> See | None:
        if not condition.adapted or (adapter := self.adapter) is None:
            return None
        if self.own:
            return BatchRepair(self.own.survey.cameras, members, adapter)
        return lambda obs, infos: adapter(obs)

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
        if condition.baseline:
            row |= {"policy": "random", "policy_hash": "random", "training_seed": None}
            row |= {"baseline": True}
        return row


def output_for(scene: Scene) -> Output:
    """The adapter's output that suits a policy trained on `scene`."""
    return "foreground" if scene == "foreground" else "restored"


def plan(
    task: TaskSource,
    policy: PolicySource,
    adapter: StrPath | Adapter | None,
    scene: Scene | None,
    size: int | None,
    render: RenderMode,
    seed: int,
    device: str,
    fixed_pixels: bool = False,
    suites: Sequence[str] = (),
    backgrounds: StrPath | None = None,
    split: str = "test",
    *,
    vecnormalize: StrPath | None = None,
    adapter_output: Output | None = None,
    metric: Metric = "return",
) -> Protocol:
    """Loads a policy and an adapter, picks the scenes, and refuses or flags what does not match."""
    check_choice("metric", metric, get_args(Metric))
    task = resolve_task(task)
    name, own = name_of(task), task if isinstance(task, OwnTask) else None
    # The policy comes first, as its module may register a suite.
    loaded = load_policy(policy, task, device, vecnormalize)
    clips = clips_for(suites, backgrounds, split)
    spec = loaded.spec
    if size is not None and spec.size and check_size(size) != check_size(spec.size):
        raise InputError(f"The policy takes frames of size {spec.size}. Leave `size` out.")
    if own and scene not in (None, "full"):
        raise InputError(f"{name} has only the scene that it draws. Leave `scene` out.")
    if not own and metric == "success":
        raise InputError(f"{name} has no notion of success. Leave `metric` out.")
    if adapter_output and adapter is None:
        raise InputError("`adapter_output` needs an adapter. Name one, or leave it out.")
    chosen = adapter.output if isinstance(adapter, Adapter) and adapter.output_was_chosen else None
    chosen = adapter_output or chosen
    own_scene = spec.scene or ("foreground" if _cuts_out(chosen) and not own else scene or "full")
    if adapter is not None and not spec.scene and own_scene == "foreground":
        log.info("The policy names no scene, so it is taken to be made for the foreground one.")
    adapted_scene, doubts = scene or "full", []
    if adapter is None:
        bare_scene = seen = "full" if own else scene or own_scene
    else:
        if not isinstance(adapter, Adapter):
            adapter = Adapter.load(adapter, device=device, task=name)
        adapter = adapter.with_output(chosen or output_for(own_scene))
        bare_scene = "full" if own else own_scene
        seen = "foreground" if _cuts_out(adapter.output) else adapted_scene
        doubts += adapter_doubts(adapter, name, adapted_scene)
    if seen != own_scene:
        doubts.append(
            f"The policy was trained on the {own_scene} scene and will see the {seen} one. "
            "To score it on its own, set neither the scene nor the adapter's output."
        )
    own_sizes = {get_suite(suite).size for suite in suites if suite != "clean"}
    side = own_sizes.pop() if size is None and len(own_sizes) == 1 else size
    frame_size = spec.size or (None if side is None else check_size(side))
    if own:
        own = own.sized(size, frame_size)
        frame_size = own.frame_size
        if own.survey.limit is None:
            doubts.append(
                f"{name} declares no time limit, so episodes are cut off after {own.max_steps} "
                "steps. Choose another limit with --max-steps."
            )
    for suite in map(get_suite, suites):
        if suite.size and frame_size != check_size(suite.size):
            doubts.append(
                f"{suite.name} is defined for frames of {suite.size} px, and these are of another "
                "size, which changes how strong it is."
            )
    if clips and split == "train":
        doubts.append("These are the training clips, so the scores say nothing of unseen ones.")
    protocol = Protocol(
        name,
        loaded,
        adapter,
        bare_scene,
        adapted_scene,
        frame_size,
        render,
        fixed_pixels,
        clips,
        seed,
        tuple(doubts),
        own,
    )
    _try_out(protocol, suites, metric)
    for doubt in doubts:
        log.warning("%s", doubt)
    return protocol


def _cuts_out(output: Output | None) -> bool:
    return output in ("foreground", "masked")


def _try_out(protocol: Protocol, suites: Sequence[str], metric: Metric) -> None:
    """One step shows a bad scene, size, clip or operator, or a policy that does not fit."""
    clean = protocol.condition("clean")
    with protocol.make_env(clean) as env:
        protocol.policy.check_spaces(env.observation_space, env.action_space)
    for condition in dict.fromkeys([*protocol.conditions([]), *map(protocol.condition, suites)]):
        list(protocol.run(condition, [0], max_steps=1))
    # Success may be told only at the end.
    if metric == "success" and [e.success for e in protocol.run(clean, [0])] == [None]:
        raise InputError(
            f"{protocol.task} puts neither `is_success` nor `success` in its info. Add one, or "
            "leave `metric` out."
        )
