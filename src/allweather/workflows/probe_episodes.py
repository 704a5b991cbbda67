"""The agent that is probed, and the episodes that it is shown."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.agents.controller import Controller, ControllerPolicy
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.memory import check_fits
from allweather.core.progress import progress
from allweather.core.seeds import episode_seed
from allweather.corruptions.scenes import Video
from allweather.corruptions.suites import get_suite
from allweather.data.stored import StoredEpisodes
from allweather.envs.external.task import OwnTask, TaskSource, name_of, resolve_task
from allweather.envs.tasks import make_state_env, task_clips
from allweather.evaluation.probes import MIN_EPISODES, split
from allweather.policies.load import load_policy, policy_file, policy_warnings
from allweather.rollout.interface import InterfacedPolicy
from allweather.rollout.policy import NoisyPolicy, Policy, RandomPolicy
from allweather.rollout.runner import Columns, Info, run_episodes
from allweather.training.worlds import World
from allweather.workflows.collect import NOISE_STRENGTHS

STEADY_EPISODES = 10


class Subject:
    """A trained agent in the world that it is probed in. The arguments are those of `probe`.

    Attributes:
        agent: Its algorithm's name.
        net: Its networks, if it learnt from pixels.
        shows_video: Whether the suite replaces the background.
    """

    def __init__(
        self,
        run: StrPath,
        task: TaskSource | None,
        env_options: Mapping[str, Any],
        suite: str | None,
        adapter: StrPath | Adapter | None,
        policy: str | None,
        data: StrPath | None,
        backgrounds: StrPath | None,
    ) -> None:
        saved = Weights.load(policy_file(Path(run)), "policy").config
        self._policy = loaded = load_policy(Path(run).absolute(), task)
        inner, spec, trained = _inner(loaded), loaded.spec, saved.get("trained", {})
        self.agent, self._name, self._driver_name = saved["agent"], str(run), policy
        self.net: Controller | None = inner.net if isinstance(inner, ControllerPolicy) else None
        if not (task := task or spec.task):
            raise InputError(f"{run} was trained on a factory's environment. Name it with --task.")
        source = resolve_task(task, env_options)
        self._stored = None if data is None else StoredEpisodes(data, name_of(source))
        if self._stored:
            if suite or policy or backgrounds:
                raise InputError("`data` fixes the episodes. Leave out suite, policy, backgrounds.")
            if self._stored.repeat != spec.action_repeat:
                raise InputError(
                    f"{data} has an action repeat of {self._stored.repeat}, and {run} one of "
                    f"{spec.action_repeat}. Collect with a policy that has the agent's."
                )
            if len(self._stored.lengths) < MIN_EPISODES:
                raise InputError(
                    f"A probe needs {MIN_EPISODES} episodes, and {data} has "
                    f"{len(self._stored.lengths)}. Collect more frames, or shorter episodes."
                )
            suite = self._stored.suite
        chosen = get_suite(suite or trained.get("suite", "clean"))
        self.shows_video = isinstance(chosen.scene, Video)
        self._adapter = _open_adapter(adapter, trained, spec.scene, name_of(source))
        scene: Any = "full" if adapter else trained.get("scene", spec.scene)
        clips = task_clips(name_of(source), [chosen], backgrounds, "test")
        self._trained, fixed = trained, trained.get("fixed_pixels", False)
        world = World(source, chosen, scene, clips, fixed, None, spec.size, spec.action_repeat)
        if isinstance(loaded, InterfacedPolicy) and not isinstance(source, OwnTask):
            raise InputError(f"{run} was trained on an environment of your own. Name that one.")
        if isinstance(source, OwnTask):
            if not isinstance(loaded, InterfacedPolicy):
                raise InputError(f"{run} was trained on {spec.task}. Leave --task out.")
            loaded.check_spaces(source.survey.observation_space, source.survey.action_space)
            sized = source.sized(None, spec.size) if source.survey.rendered else source
            world = dataclasses.replace(world, task=sized, interface=loaded.interface)
        self._world = world
        self._state_sizes: set[int] = set()
        self._driver = _inner(load_policy(policy, source)) if policy else inner
        for key in ("size", "action_repeat", "scene"):
            if (its := getattr(self._driver.spec, key)) not in (None, getattr(spec, key)):
                raise InputError(
                    f"The policy {policy} has the {key} {its}, and {run} {getattr(spec, key)}. "
                    "Record its episodes with `allweather collect`, and pass --data."
                )

    def describe(self) -> dict[str, Any]:
        """What tells one probe from another."""
        return {
            "agent": self.agent,
            "weights": self._policy.hash,
            "task": name_of(self._world.task),
            "suite": self._world.suite.name,
            "clips": self._world.clips and self._world.clips.hash,
            "adapter": self._adapter and (self._adapter.hash or self._adapter.name),
            "policy": self._driver_name,
            "data": self._stored and self._stored.hash,
        }

    def facts(self, episodes: Sequence[Columns], seed: int) -> dict[str, object]:
        """The same, for a reader."""
        source = f"{self._driver_name or 'the agent'} under action noise, seed {seed}"
        rows, held_out = sum(len(e["frames"]) for e in episodes), len(split(episodes)[1])
        return {
            "Agent": f"{self.agent}, from {self._name}",
            "Task": f"{name_of(self._world.task)} under {self._world.suite.name}",
            "Adapter": self._adapter.name if self._adapter else "None",
            "Episodes": f"{len(episodes)} with {rows:,} frames, of which {held_out} are held out",
            "From": self._stored.path.name if self._stored else source,
        }

    def doubts(self, episodes: Sequence[Columns]) -> list[str]:
        """Returns what makes the scores on these episodes less than they seem."""
        stored, trained, doubts = self._stored, self._trained, []
        doubts += policy_warnings(self._policy, name_of(self._world.task))
        known, held_out = split(episodes)
        if trained.get("adapter") and not self._adapter:
            doubts.append("It was trained behind an adapter. To keep that, name it with --adapter.")
        if stored and stored.hash == trained.get("data"):
            doubts.append("It was trained on these episodes. Collect others with another --seed.")
        elif stored and stored.split not in (None, "test"):
            doubts.append("The file shows training backgrounds. Collect with --split test.")
        if stored and trained.get("scene") == "foreground" and not self._adapter:
            doubts.append("It was trained on the foreground scene, and the file has the full one.")
        clips = [{e["clip"][0] for e in part if "clip" in e} for part in (known, held_out)]
        if clips[0] & clips[1]:
            doubts.append("Held-out episodes repeat clips, so a probe may know them by heart.")
        if len(held_out) < STEADY_EPISODES:
            doubts.append(
                f"Only {len(held_out)} episodes are held out, so the scores are rough. Use more "
                "frames, or shorter episodes."
            )
        return doubts

    def positions(self) -> np.ndarray | slice:
        """Which parts of the true state a frame can show."""
        if isinstance(self._world.task, str):
            with make_state_env(self._world.task) as env:
                if hasattr(env.simulator, "positions"):
                    return env.simulator.positions()
        return slice(None)

    def episodes(self, frames: int, steps: int, seed: int) -> list[Columns]:
        """Returns episodes whose `frames` are what the agent sees, beside the `unrepaired` ones."""
        size, episodes, rows = self._world.size, [], 0
        assert size
        check_fits("The episodes", 7 * frames * size[0] * size[1], "Lower --frames.")
        source = self._read() if self._stored else self._play(steps, seed)
        with progress("Gathering episodes", frames) as bar:
            for episode in source:
                episodes.append(episode)
                bar.update(rows := rows + len(episode["frames"]))
                if rows >= frames and len(episodes) >= MIN_EPISODES:
                    break
        return episodes

    def _read(self) -> Iterator[Columns]:
        assert self._stored
        assert self._world.size
        for episode in self._stored.read(self._world.size):
            yield episode | {
                "unrepaired": episode["frames"],
                "frames": self._seen(episode["frames"]),
            }

    def _play(self, steps: int, seed: int) -> Iterator[Columns]:
        own = isinstance(self._world.task, OwnTask)
        strengths = NOISE_STRENGTHS[: 1 if own else None]
        with contextlib.ExitStack() as closing:
            options = {"state": True, "masks": self.shows_video}
            envs = [closing.enter_context(self._world.make_env(**options)) for _ in strengths]
            space, driver = envs[0].action_space, self._driver
            if isinstance(driver, RandomPolicy):
                driver = RandomPolicy(space)
            for first in itertools.count(step=len(envs)):
                numbers = range(first, first + len(envs))
                noise = [NOISE_STRENGTHS[n % len(NOISE_STRENGTHS)] for n in numbers]
                for episode in run_episodes(
                    envs,
                    [episode_seed(seed, "probe", number) for number in numbers],
                    NoisyPolicy(driver, noise, 0.7, space),
                    preprocess=lambda _, infos: np.stack([info["seen"] for info in infos]),
                    record=self._record,
                    max_steps=steps,
                ):
                    yield episode.columns()

    def _record(self, obs: np.ndarray, info: Info) -> dict[str, Any]:
        info["seen"] = self._seen(obs)  # the driver reads it next, so the adapter runs once
        names = {"masks": "mask", "distractors": "distractor", "backgrounds": "background"}
        names |= {"audit_mode": "corruption", "clip": "clip"}
        truth = {column: info[key] for column, key in names.items() if key in info}
        truth |= {"states": _numbers(info["state"])} if "state" in info else {}
        self._state_sizes.add(len(truth.get("states", [])))
        if len(self._state_sizes) > 1:
            raise InputError(
                'info["state"] must be there, at one size, on reset and on every step.'
            )
        return {"frames": info["seen"], "unrepaired": obs, **truth}

    def _seen(self, frames: np.ndarray) -> np.ndarray:
        return self._adapter(frames) if self._adapter else frames


def _inner(policy: Policy) -> Policy:
    return policy.inner if isinstance(policy, InterfacedPolicy) else policy


def _numbers(state: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(numbers := np.ravel(state).astype(np.float32)).all():
            return numbers
    raise InputError(f'info["state"] must be an array of finite numbers; got {state!r:.80}.')


def _open_adapter(
    source: StrPath | Adapter | None, trained: Mapping[str, Any], scene: str | None, task: str
) -> Adapter | None:
    if source is None or isinstance(source, Adapter):
        return source
    output: Any = trained.get("adapter_output") or (
        "foreground" if scene == "foreground" else "restored"
    )
    return Adapter.load(source, output, "cpu", task)
