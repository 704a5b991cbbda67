"""The check before a run: a few steps that show whether episodes are what the statistics assume."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.core.fingerprint import partial_hash
from allweather.core.global_rngs import GlobalRngs
from allweather.core.imports import wrap_user_errors
from allweather.core.seeds import episode_seed
from allweather.corruptions.suites import get_suite
from allweather.envs.task import EnvConfig, Task
from allweather.rollout.instructions import instruction_in
from allweather.rollout.policy import Policy, RandomPolicy
from allweather.rollout.runner import run_episodes
from allweather.wrappers.transform import FrameTransform, Sample, Transform

log = logging.getLogger(__name__)

STEPS, LARGE_STEPS, LARGE_PIXELS = 8, 3, 256 * 256
SEEDS = 5
MAX_DELAY = 64
RESETS = (1, 5, 2, 11)  # a start may serve several episodes in a row
SPARE_SECONDS = 1.0  # for repeats that only add confidence
# Of the values that change with the seed, the share that a renderer's noise may change without it.
RENDER_NOISE = 0.02

Trace = list[dict[str, Any]]
# Builds a task's environments, each from a seed and a count of resets.
Opener = Callable[
    [Task, EnvConfig, list[tuple[int, int]]], contextlib.AbstractContextManager[list[gym.Env]]
]


@dataclass(frozen=True)
class Findings:
    """What the check found.

    Attributes:
        batch: How many episodes may run at once.
        counts_resets: Whether an instance's start follows how often it has been reset.
        repeats: Whether an episode should be the same each time it is played.
        is_unchanged: Plays the check's first steps again, and says if they are still the same.
        warnings: What a reader of the scores should know.
    """

    batch: int = 1
    counts_resets: bool = False
    repeats: bool = True
    is_unchanged: Callable[[], bool] = field(default=lambda: True, repr=False)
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
            seeding = trial.check_seeding()
            task.checked["seeding"] = dataclasses.replace(seeding, is_unchanged=trial.is_unchanged)
            trial.check_reach()
        findings = task.checked["seeding"]
        if batch > 1 and "independent" not in task.checked:
            task.checked["independent"] = trial.is_independent()
        batch = batch if task.checked.get("independent") else 1
    unfixed = policy.check_episodes(lambda: trial.observations(policy), task.unseeded)
    repeats, warnings = not (unfixed or task.unseeded), (*findings.warnings, *unfixed)
    return dataclasses.replace(findings, batch=batch, repeats=repeats, warnings=warnings)


def check_elsewhere(task: Task, config: EnvConfig, open_envs: Opener) -> None:
    """Refuses a user's environment that plays otherwise in a worker, or beside another instance."""
    if not (task.needs_check or task.code):
        return
    if task.unseeded:
        raise InputError(f"No seed fixes {task.name}, so its instances cannot be compared.")
    trial = _Trial(task, config)
    if "independent" not in task.checked:
        task.checked["independent"] = trial.is_independent()
    if not (task.checked["independent"] and trial.is_same_in(open_envs)):
        raise InputError(f"{task.name} plays otherwise in another process, or beside itself.")


def fingerprint(
    task: Task, config: EnvConfig, policy: Policy | None = None, steps: int = 0
) -> str | None:
    """Identifies a user's environment, and policy, by their code and by the start of an episode.

    The episode shows what code cannot, such as a changed data file. Its values are rounded, so
    that another machine gives the same. The result is None if all the code is allweather's.
    `steps` replaces the check's own number of them.
    """
    code = [task.code, policy and policy.code]
    if not any(code):
        return None
    trace = [] if task.unseeded else _Trial(task, config).play([0], steps=steps)
    cameras = task.cameras if task.policy_cameras is None else task.policy_cameras
    colours = [camera.read(row["obs"]).mean((0, 1, 2)) for row in trace[:1] for camera in cameras]
    sample: list[Any] = [(colour // 4).tolist() for colour in colours]
    sample += [float(f"{row['reward']:.3g}") for row in trace]
    if policy and policy.code and not policy.hash:
        policy.reset(seed=0)
        sample += [
            np.round(policy.act(policy.instructed(row["obs"], row)), 2).tolist() for row in trace
        ]
        policy.finish(trial=True)
    return partial_hash(code, str(task.observation_space), str(task.action_space), sample)


def open_episode(task: Task, config: EnvConfig, seed: int, resets: int = 0) -> gym.Env:
    """Builds the environment of one episode, and moves it on by so many resets.

    Those pass its wrappers by, for which a second reset may be a step, a sample or an error.
    """
    with GlobalRngs(seed), contextlib.ExitStack() as closing:
        env = closing.enter_context(task.make(config))
        for _ in range(resets):
            with wrap_user_errors(f"The environment {task.name}"):
                env.unwrapped.reset(seed=seed)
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
        by_seed, repeats, counted = 0, [], []
        for number, resets in enumerate(RESETS, start=1):
            by_seed = max(by_seed, distance(first, self.seeded(number)))
            repeats.append(self.play([0]))
            counted.append(self.play([0], resets=resets))
            if (by_seed or distance(first, counted[-1])) and not self._has_time():
                break
        if not all(map(self._is_first, repeats)):
            if not self._task.unseeded:
                raise InputError(
                    f"Two runs of {name} with one seed and the same actions differ, so episodes "
                    "would neither pair up nor repeat. Draw all its randomness from "
                    "self.np_random, after super().reset(seed=seed), or pass --unseeded."
                )
            return Findings(warnings=(f"A seed does not fix {name}, so episodes do not pair up.",))
        # Later steps may differ by what a reset leaves behind in a physics engine.
        if not all(self._is_first(trace, rows=1 if by_seed else None) for trace in counted):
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
        static = [_Static(self._task.cameras)]
        # A wrapper may treat the reset's frame otherwise than the steps', or delay them.
        clean, noisy = self.seeded(0)[1:], self.play([0], static)[1:]
        if not distance(clean, noisy):
            clean, noisy = (self.play([0], one, steps=MAX_DELAY)[1:] for one in ((), static))
        missed = not distance(clean, noisy)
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

    def is_same_in(self, open_envs: Opener) -> bool:
        seeds = [episode_seed(0, "check", number) for number in (0, 1)]
        with open_envs(self._task, self._config, [(seed, 0) for seed in seeds]) as envs:
            return self._is_first(self._trace(envs, seeds))

    def is_unchanged(self) -> bool:
        return self._is_first(self.play([0]))

    def observations(self, policy: Policy) -> list[Any]:
        """Returns what a policy might meet, from several episodes."""
        numbers = [n for n in range(SEEDS) if n < 2 or self._has_time()]
        return [policy.instructed(row["obs"], row) for n in numbers for row in self.seeded(n)]

    def play(
        self,
        numbers: Sequence[int],
        transforms: Sequence[Transform] = (),
        resets: int = 0,
        steps: int = 0,
    ) -> Trace:
        """Plays episodes side by side, and returns the first one's observations and rewards."""
        seeds = [episode_seed(0, "check", number) for number in numbers]
        with contextlib.ExitStack() as closing:
            envs = [closing.enter_context(self._open(seed, resets)) for seed in seeds]
            return self._trace(envs, seeds, transforms, steps)

    def _trace(
        self,
        envs: Sequence[gym.Env],
        seeds: Sequence[int],
        transforms: Sequence[Transform] = (),
        steps: int = 0,
    ) -> Trace:
        episodes = run_episodes(
            envs,
            seeds,
            _FixedActions(self._task.action_space),
            transforms=transforms,
            record=lambda obs, info: {"obs": copy.deepcopy(obs), "task": instruction_in(info)},
            max_steps=steps or self._steps,
        )
        rows = {episode.index: episode.rows for episode in episodes}[0]
        return [{"obs": row["obs"], "task": row["task"], "reward": row["rewards"]} for row in rows]

    def _open(self, seed: int, resets: int) -> gym.Env:
        env = open_episode(self._task, self._config, seed, resets)
        if env.unwrapped is self._last_env and type(env.unwrapped).close is not gym.Env.close:
            raise InputError(
                f"{self._task.name} returns one and the same environment at each call, and each "
                "episode closes its own. Build a new instance inside the factory."
            )
        self._last_env = env.unwrapped
        return env

    def _is_first(self, trace: Trace, rows: int | None = None) -> bool:
        """Whether this is the first seed's episode again, but for a renderer's noise."""
        first, other, trace = self.seeded(0)[:rows], self.seeded(1)[:rows], trace[:rows]
        if distance(first, trace, images=False):
            return False
        return distance(first, trace) <= RENDER_NOISE * distance(first, other)

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline


class _Static(FrameTransform):
    """Leaves nothing of a picture, so that not even a robust detector gives the same."""

    def apply(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            rng = np.random.default_rng(sample.added["step"])
            for name, frames in sample.frames.items():
                sample.frames[name] = rng.integers(256, size=frames.shape, dtype=np.uint8)


class _FixedActions(RandomPolicy):
    """Draws the same actions whatever the episode's seed, and others for each member of a batch."""

    def step(self, obs: Any, state: Any, rng: Any) -> tuple[np.ndarray, Any]:
        streams = state or [np.random.default_rng(member) for member in range(len(rng))]
        return super().step(obs, None, streams)[0], streams


def distance(a: Any, b: Any, images: bool = True) -> int:
    """Counts the values in which two observations, or lists of them, plainly differ.

    >>> first = {"eye": np.uint8([[0, 9, 200]]), "time": 1}
    >>> distance(first, {"eye": np.uint8([[1, 0, 0]]), "time": 2})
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
