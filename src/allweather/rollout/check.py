"""The check before a run: a few steps that show whether episodes are what the statistics assume."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.core.fingerprint import partial_hash
from allweather.core.global_rngs import GlobalRngs
from allweather.core.seeds import episode_seed
from allweather.corruptions.suites import get_suite
from allweather.envs.task import EnvConfig, Task
from allweather.rollout.policy import Policy, RandomPolicy
from allweather.rollout.runner import run_episodes

log = logging.getLogger(__name__)

STEPS, LARGE_STEPS, LARGE_PIXELS = 8, 3, 256 * 256
SEEDS = 5
SPARE_SECONDS = 1.0  # for repeats that only add confidence
# Of the values that change with the seed, the share that a renderer's noise may change without it.
RENDER_NOISE = 0.02

Trace = list[dict[str, Any]]


@dataclass(frozen=True)
class Findings:
    """What the check found.

    Attributes:
        batch: How many episodes may run at once.
        counts_resets: Whether an instance's start follows how often it has been reset.
        warnings: What a reader of the scores should know.
    """

    batch: int = 1
    counts_resets: bool = False
    warnings: tuple[str, ...] = ()


def check_run(task: Task, config: EnvConfig, policy: Policy, batch: int = 1) -> Findings:
    """Tries a task and a policy, and refuses what would give a wrong number.

    `batch` is how many episodes the caller would run at once. With 1, no two instances are open.
    """
    trial = _Trial(task, config)
    findings = Findings()
    batch = batch if policy.batched and not task.may_restart else 1
    if task.needs_check:
        if "seeding" not in task.checked:
            log.info("%s", _describe_cameras(task))
            task.checked["seeding"] = trial.check_seeding()
            trial.check_reach()
        findings = task.checked["seeding"]
        if batch > 1 and "independent" not in task.checked:
            task.checked["independent"] = trial.is_independent()
        batch = batch if task.checked.get("independent") else 1
    warnings = [*findings.warnings, *policy.check_episodes(trial.observations, task.unseeded)]
    return dataclasses.replace(findings, batch=batch, warnings=tuple(warnings))


def fingerprint(task: Task, config: EnvConfig, policy: Policy | None = None) -> str | None:
    """Identifies a user's environment, and policy, by their code and by the start of an episode.

    The episode shows what code cannot, such as a changed data file. Its values are rounded, so
    that another machine gives the same. The result is None if all the code is allweather's.
    """
    code = [task.code, policy and policy.code]
    if not any(code):
        return None
    trace = [] if task.unseeded else _Trial(task, config).seeded(0)
    cameras = task.cameras if task.policy_cameras is None else task.policy_cameras
    colours = [camera.read(row["obs"]).mean((0, 1, 2)) for row in trace[:1] for camera in cameras]
    sample: list[Any] = [(colour // 4).tolist() for colour in colours]
    sample += [float(f"{row['reward']:.3g}") for row in trace]
    if policy and policy.code and not policy.hash:
        policy.reset(seed=0)
        sample += [np.round(policy.act(row["obs"]), 2).tolist() for row in trace]
        policy.finish(trial=True)
    return partial_hash(code, str(task.observation_space), str(task.action_space), sample)


def open_episode(task: Task, config: EnvConfig, seed: int, resets: int = 0) -> gym.Env:
    """Builds the environment of one episode, and moves it on by so many resets."""
    with GlobalRngs(seed), contextlib.ExitStack() as closing:
        env = closing.enter_context(task.make(config))
        for _ in range(resets):
            env.reset(seed=seed)
        closing.pop_all()
    return env


class _Trial:
    """Plays the starts of a few episodes, always with the same random actions."""

    def __init__(self, task: Task, config: EnvConfig) -> None:
        self._task = task
        self._config = dataclasses.replace(
            config, suite=get_suite("clean"), masks=False, state=False, monitored=True
        )
        self._steps = STEPS if math.prod(task.size) <= LARGE_PIXELS else LARGE_STEPS
        self._deadline = time.monotonic() + SPARE_SECONDS
        self._last_env: gym.Env | None = None
        self.seeded = functools.cache(lambda number: self.play([number]))

    def check_seeding(self) -> Findings:
        """Finds what sets an episode's start: the seed, a count of resets, chance, or nothing."""
        name, first = self._task.name, self.seeded(0)
        by_seed = by_count = 0
        repeats = [self.play([0])]
        for number in range(1, SEEDS):
            by_seed = max(by_seed, distance(first, self.seeded(number)))
            with contextlib.suppress(InputError):  # a wrapper may forbid an early reset
                by_count = max(by_count, distance(first, self.play([0], resets=number)))
            if (by_seed or by_count) and not self._has_time():
                break
            repeats.append(self.play([0]))
        if not all(map(self._is_first, repeats)):
            if not self._task.unseeded:
                raise InputError(
                    f"Two runs of {name} with one seed and the same actions differ, so episodes "
                    "would neither pair up nor repeat. Draw all its randomness from "
                    "self.np_random, after super().reset(seed=seed), or pass --unseeded."
                )
            return Findings(warnings=(f"A seed does not fix {name}, so episodes do not pair up.",))
        if by_count > 2 * by_seed and self._resets_arrive():
            log.info("Its start follows a count of resets, so episode i comes after i resets.")
            return Findings(counts_resets=True)
        if not by_seed:
            alike = (
                f"{name} has the same start under every seed that was tried. Unless the seed "
                "acts later, a deterministic policy plays one clean episode over and over."
            )
            return Findings(warnings=(alike,))
        return Findings()

    def check_reach(self) -> None:
        """Refuses a user's wrappers that do not build on the frames which they are given."""
        if self._task.policy_cameras is None:
            return
        clean, noisy = self.seeded(0), self.play([0], suite="gaussian_noise@1")
        missed = not distance(clean, noisy) and not distance(clean, self.play([0], suite="haze@1"))
        for camera in self._task.policy_cameras:
            before, after = ([camera.get(row["obs"]) for row in rows] for rows in (clean, noisy))
            moves = distance(before[:-1], before[1:])  # a goal's picture does not
            missed = missed or bool(moves and camera.name and not distance(before, after))
        if missed:
            raise InputError(
                "The corruption does not reach what the policy sees, because a wrapper of "
                "`preprocess` takes its pictures from the simulator. Make it work on the "
                "observation that it is given, or move it into the factory."
            )

    def is_independent(self) -> bool:
        """Whether an episode stays the same while another instance comes, plays and goes."""
        try:
            independent = self._is_first(self.play([0, 1]))
        except InputError:
            independent = False
        if not independent:
            log.info("Its instances are not independent, so episodes run one at a time.")
        return independent

    def observations(self) -> list[Any]:
        """Returns what a policy might meet, from several episodes."""
        numbers = [n for n in range(SEEDS) if n < 2 or self._has_time()]
        return [row["obs"] for number in numbers for row in self.seeded(number)]

    def play(self, numbers: Sequence[int], resets: int = 0, suite: str = "clean") -> Trace:
        """Plays episodes side by side, and returns the first one's observations and rewards."""
        config = dataclasses.replace(self._config, suite=get_suite(suite))
        seeds = [episode_seed(0, "check", number) for number in numbers]
        with contextlib.ExitStack() as closing:
            envs = [closing.enter_context(self._open(config, seed, resets)) for seed in seeds]
            episodes = run_episodes(
                envs,
                seeds,
                _FixedActions(self._task.action_space),
                record=lambda obs, info: {"obs": copy.deepcopy(obs)},
                max_steps=self._steps,
            )
            rows = {episode.index: episode.rows for episode in episodes}[0]
        return [{"obs": row["obs"], "reward": row["rewards"]} for row in rows]

    def _open(self, config: EnvConfig, seed: int, resets: int) -> gym.Env:
        env = open_episode(self._task, config, seed, resets)
        if env.unwrapped is self._last_env and type(env.unwrapped).close is not gym.Env.close:
            raise InputError(
                f"{self._task.name} returns one and the same environment at each call, and each "
                "episode closes its own. Build a new instance inside the factory."
            )
        self._last_env = env.unwrapped
        return env

    def _is_first(self, trace: Trace) -> bool:
        """Whether this is the first seed's episode again, but for a renderer's noise."""
        first, other = self.seeded(0), self.seeded(1)
        if distance(first, trace, images=False):
            return False
        return distance(first, trace) <= RENDER_NOISE * distance(first, other)

    def _resets_arrive(self) -> bool:
        """Whether a second reset starts anew. Atari's wrapper for lives makes it a step instead."""
        with self._open(self._config, 0, resets=1) as env:
            inner = env.unwrapped
            with mock.patch.object(inner, "reset", wraps=inner.reset) as reset:
                env.reset(seed=0)
        return reset.called

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline


class _FixedActions(RandomPolicy):
    """Draws the same actions whatever the episode's seed, and others for each member of a batch."""

    def step(self, obs: Any, state: Any, rng: Any) -> tuple[np.ndarray, Any]:
        streams = state or [np.random.default_rng(member) for member in range(len(rng))]
        return super().step(obs, None, streams)[0], streams


def distance(a: Any, b: Any, images: bool = True) -> int:
    """Counts the values in which two observations, or lists of them, plainly differ.

    >>> distance({"eye": np.uint8([0, 9, 200]), "time": 1}, {"eye": np.uint8([1, 0, 0]), "time": 2})
    2
    """
    first, second = dict(_leaves(a)), dict(_leaves(b))
    count = 0
    for path in first.keys() | second.keys():
        x, y = np.asarray(first.get(path)), np.asarray(second.get(path))
        if x.ndim > 1 and not images:
            continue
        if x.shape != y.shape:
            count += max(x.size, y.size)
        elif {x.dtype.kind, y.dtype.kind} <= set("biuf"):
            is_image = x.ndim > 1 and x.max(initial=0) > 0
            # A GPU may round a pixel the other way.
            noise = 0.01 * float(x.max()) if is_image else 1e-6
            count += int((~np.isclose(x, y, rtol=1e-5, atol=noise, equal_nan=True)).sum())
        elif x.dtype.kind == "U":
            count += int((x != y).sum())
    return count


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Clocks are left out: they differ from run to run, and are no part of an episode's start."""
    if isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            if "time" not in str(key).lower():
                yield from _leaves(part, (*path, key))
    else:
        yield path, value


def _describe_cameras(task: Task) -> str:
    whole = "render()" if task.resizable else "the observation"
    names = [
        f"{c.name or whole} ({c.layout.size[0]}x{c.layout.size[1]}, {c.layout.axes})"
        for c in task.cameras
    ]
    return f"Cameras of {task.name}: {', '.join(names)}."
