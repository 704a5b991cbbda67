"""What an evaluation runs: its conditions, and the episodes that they share."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from allweather.adapter.adapt import RestoreTransform
from allweather.adapter.fallback import Fallback
from allweather.adapter.runtime import Adapter, open_adapter, output_for
from allweather.core.errors import InputError, check_range
from allweather.core.files import StrPath
from allweather.core.global_rngs import GlobalRngs
from allweather.core.seeds import episode_seed
from allweather.corruptions.suites import get_suite
from allweather.envs.simulated import describe_rendering
from allweather.envs.simulator import Scene
from allweather.envs.task import EnvConfig, Task
from allweather.evaluation.statistics import Metric
from allweather.media.frames import Size, check_size
from allweather.policies.load import PolicySource, load_policy, policy_warnings, suit_policy
from allweather.rollout.check import Findings, check_run
from allweather.rollout.cores import Cores
from allweather.rollout.policy import Policy, RandomPolicy
from allweather.rollout.runner import Episode, run_episodes
from allweather.wrappers.transform import Transform

log = logging.getLogger(__name__)

FORMAT = 1
MAX_SEVERITIES = 50

Row = dict[str, Any]


class Condition(NamedTuple):
    """A suite on a scene, without or with the adapter. In the `baseline`, a random policy acts."""

    suite: str
    adapted: bool
    scene: Scene
    baseline: bool = False


BASELINE = Condition("clean", False, "full", baseline=True)


def row_key(row: Row) -> tuple[Condition, int]:
    """The condition and the number of a row's episode."""
    adapted, baseline = bool(row["adapter"]), bool(row.get("baseline"))
    return Condition(row["suite"], adapted, row["scene"], baseline), row["episode"]


@dataclass(frozen=True)
class Protocol:
    """A policy and an adapter that have been checked against a task.

    Attributes:
        config: The environment without the adapter. A condition sets its suite and its scene.
        adapter: With the output that the policy needs.
        adapted_scene: The scene of the episodes with the adapter.
        warnings: How the policy or the adapter is used outside what it was made for.
        fallback: What the policy is given where the adapter's confidence is low.
        metric: What will be scored.
        batch: How many episodes the user would have run at once.
    """

    task: Task
    config: EnvConfig
    policy: Policy
    adapter: Adapter | None
    adapted_scene: Scene
    seed: int
    warnings: tuple[str, ...]
    fallback: Fallback = field(default_factory=Fallback)
    metric: Metric = "return"
    batch: int = 1

    @functools.cached_property
    def findings(self) -> Findings:
        """What the check before the run finds, such as how many episodes may really run at once."""
        return check_run(self.task, self.config, self.policy, self.batch)

    @property
    def fallback_settings(self) -> dict[str, Any] | None:
        """The fallback as JSON, if there is one."""
        return dataclasses.asdict(self.fallback) if self.fallback.fallback else None

    @property
    def may_overlap(self) -> bool:
        """Whether batches may run side by side. A user's restorer may not bear threads."""
        is_ours = not self.adapter or self.adapter.hash is not None
        return self.batch > 1 and self.policy.reentrant and is_ours

    def condition(self, suite: str, adapted: bool = False) -> Condition:
        """A suite on its scene. Colour and video suites always start from the full one."""
        scene = self.adapted_scene if adapted else self.config.scene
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

    def env_config(self, condition: Condition) -> EnvConfig:
        """The environment of a condition. The adapter is not in it: it runs on batches."""
        suite, pixels = get_suite(condition.suite), not condition.baseline
        return dataclasses.replace(self.config, suite=suite, scene=condition.scene, pixels=pixels)

    def run(
        self,
        condition: Condition,
        numbers: Sequence[int],
        watch: Transform | None = None,
        envs: Sequence[gym.Env] = (),
        cores: Cores | None = None,
        **options: Any,
    ) -> Iterator[Episode]:
        """Runs the numbered episodes as one batch, in new `envs` by default, and yields each.

        `watch` is shown what the policy is, with the adapter's trace. `options` are the runner's.
        """
        seeds = [episode_seed(self.seed, "evaluate", number) for number in numbers]
        policy = RandomPolicy(self.task.action_space) if condition.baseline else self.policy
        transforms: list[Transform] = []
        if self.adapter and condition.adapted:
            transforms.append(
                RestoreTransform(self.adapter, self.task.cameras, self.fallback, trace=bool(watch))
            )
        if watch:
            transforms.append(watch)
        with contextlib.ExitStack() as closing:
            cores = cores or Cores()
            envs = envs or closing.enter_context(self._open(condition, numbers, cores))
            options |= {"transforms": transforms, "turn": cores.turn}
            for episode in run_episodes(envs, seeds, policy, **options):
                if self.metric != "return" and (told := episode.outcome.unreadable):
                    raise InputError(
                        f"{self.task.name} gave {told}, which is neither true nor false. Make it "
                        "one bool in a wrapper, or leave `metric` out."
                    )
                yield episode

    def try_out(self, suites: Sequence[str]) -> dict[str, Any]:
        """Does the check, logs the warnings, and takes a step under each suite to see what fails.

        Returns:
            The facts of the renderer.
        """
        for warning in (*self.warnings, *self.findings.warnings):
            log.warning("%s", warning)
        if self.adapter and self.adapter.hash is None:
            _check_forgets(self.adapter, self.task.size)
        clean = self.condition("clean")
        rendering: dict[str, Any] = {}
        others = [suite for suite in suites if suite != "clean"] or ["clean"]
        tried = [clean, *(self.condition(suite, bool(self.adapter)) for suite in others)]
        for condition in dict.fromkeys(tried):
            # Success may be told only at the end.
            to_end = condition == clean and self.metric != "return" and not self.task.has_success
            with self._open(condition, [0], Cores()) as (env,):
                (episode,) = self.run(condition, [0], envs=[env], max_steps=None if to_end else 1)
                rendering = rendering or describe_rendering(env)
            if to_end and episode.success is None:
                raise InputError(
                    f"{self.task.name} puts neither `is_success` nor `success` in its info, as "
                    "true or false, in its first episode. Set one, on failure too, or leave "
                    "`metric` out."
                )
        self.policy.finish(trial=True)
        return rendering

    def _open(
        self, condition: Condition, numbers: Sequence[int], cores: Cores
    ) -> contextlib.AbstractContextManager[list[gym.Env]]:
        counts = self.findings.counts_resets
        starts = [(episode_seed(self.seed, "evaluate", n), n if counts else 0) for n in numbers]
        return cores.open(self.task, self.env_config(condition), starts)

    def row(self, condition: Condition, number: int, episode: Episode) -> Row:
        """Describes a finished episode, with all that tells it from another run's."""
        adapter = self.adapter if condition.adapted else None
        config = self.env_config(condition)
        clips = self.task.clips_shown(config)
        row = {
            "format": FORMAT,
            "task": self.task.name,
            "suite": condition.suite,
            "scene": condition.scene,
            "policy": self.policy.name,
            "adapter": adapter and adapter.name,
            "seed": self.seed,
            "episode": number,
            "return": episode.total_reward,
            "length": episode.length,
            "env_seed": episode.seed,
            "suite_hash": self.task.suite_hash(config),
            "suite_version": config.suite.version,
            "backgrounds": clips and clips.source,
            "split": clips and clips.split,
            "clip": episode.info.get("clip"),
            "policy_hash": self.policy.hash,
            "adapter_hash": adapter and adapter.hash,
            "adapter_output": adapter and adapter.output,
            "training_seed": self.policy.training_seed,
            "render": config.render,
            "size": list(self.task.size),
            "action_repeat": config.action_repeat,
            **self.task.settings,
            **self.task.row_defaults,
        }
        if episode.success is not None:
            row |= {"success": episode.success, "success_once": episode.outcome.once}
        if adapter and self.fallback_settings:
            row["fallback"] = self.fallback_settings
        if self.policy.note and not condition.baseline:
            row["policy_note"] = self.policy.note
        if condition.baseline:
            row |= {"policy": "random", "policy_hash": "random", "training_seed": None}
            row["baseline"] = True
        return row


def _check_forgets(adapter: Adapter, size: Size) -> None:
    """Refuses a user's restorer that remembers, as it is shown all episodes and cameras in turn."""
    frame = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    repairs = []
    for before in (frame, 255 - frame):
        adapter(before)
        with GlobalRngs(0):
            repairs.append(adapter(frame).astype(int))
    if np.abs(repairs[0] - repairs[1]).mean() > 0.5:
        raise InputError(
            f"The restorer {adapter.name} repairs one frame in two ways, so episodes would bear on "
            "one another. Make it a function of the frame alone. One with memory can stand in "
            "`preprocess`, as a wrapper that forgets at each reset."
        )


def plan_protocol(
    task: Task,
    policy: PolicySource,
    adapter: StrPath | Adapter | None,
    config: EnvConfig | None = None,
    *,
    suites: Sequence[str] = (),
    scene: Scene | None = None,
    seed: int = 0,
) -> Protocol:
    """Picks the scenes for a policy and an adapter, and refuses or flags what does not match."""
    policy = load_policy(policy, task)
    config = dataclasses.replace(config or EnvConfig(), scene=scene or "full", monitored=True)
    sides = {get_suite(suite).size for suite in suites if suite != "clean"}
    task, config = suit_policy(policy, task, config, sides.pop() if len(sides) == 1 else None)
    adapter = open_adapter(adapter, None, "cpu", task.name)
    trained_on = policy.spec.scene or config.scene
    seen = bare_scene = scene or (trained_on if trained_on in task.scenes else "full")
    warnings = []
    if adapter:
        if (
            not adapter.has_mask and not scene
        ):  # it can repair the policy's scene, and not cut it out
            config = dataclasses.replace(config, scene=bare_scene)
        if not adapter.output_was_chosen and (adapter.has_mask or config.scene != trained_on):
            adapter = adapter.with_output(output_for(trained_on))
        seen = config.scene if adapter.output == "restored" else "foreground"
        if not policy.spec.scene and seen == "foreground" and seen in task.scenes:
            log.info("The policy names no scene, so it is taken to be made for the foreground one.")
            trained_on = seen
        bare_scene = trained_on if trained_on in task.scenes else "full"
        warnings += adapter.warnings(task.name, config.scene)
    warnings += policy_warnings(policy, task.name)
    if policy.note:
        warnings.append(f"These scores are of a policy that learnt from {policy.note}.")
    if seen != trained_on:
        warnings.append(
            f"The policy was trained on the {trained_on} scene and will see the {seen} one. "
            "To score it on its own, set neither the scene nor the adapter's output."
        )
    warnings += task.warnings
    for suite in map(get_suite, suites):
        if suite.size and task.size != check_size(suite.size):
            warnings.append(
                f"{suite.name} is defined for frames of {suite.size} px, and these are of another "
                "size, which changes how strong it is."
            )
    if config.clips and config.clips.split == "train":
        warnings.append("These are the training clips, so the scores say nothing of unseen ones.")
    bare = dataclasses.replace(config, scene=bare_scene)
    return Protocol(task, bare, policy, adapter, config.scene, seed, tuple(warnings))


def plan_severities(
    suites: Sequence[str], severities: Sequence[float]
) -> dict[str, dict[str, float]]:
    """Maps each operator of the suites to the suites of its sweep, and those to their severity."""
    if isinstance(severities, str) or not hasattr(severities, "__len__"):
        raise InputError(f"`severities` is a list such as [0.25, 0.5, 1]; got {severities!r}.")
    if not len(severities):
        return {}
    steps = sorted({round(check_range("Each severity", s, 0, 1), 6) for s in severities} - {0})
    if not 1 <= len(steps) <= MAX_SEVERITIES:
        raise InputError(f"A sweep has 1 to {MAX_SEVERITIES} severities above 0; got {len(steps)}.")
    modes = [mode for suite in suites for mode in get_suite(suite).modes]
    if any(mode.operator.variant == "release" for mode in modes):
        raise InputError("A sweep uses the paper's operators, so sweep vdcs, not vdcs-release.")
    operators = [mode.corruption for mode in modes if mode.corruption != "clean"]
    if not operators:
        raise InputError(
            "A sweep varies the operators of the suites, and these have none. Add a suite such "
            "as vdcs or rain, or leave the severities out."
        )
    return {name: {f"{name}@{step:g}": step for step in steps} for name in operators}
