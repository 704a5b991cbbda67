"""Running a batch of episodes in step, so that networks see one batch a step."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.seeds import derive_rng, episode_seed
from allweather.rollout.policy import NoisyPolicy, Policy
from allweather.rollout.success import Success
from allweather.rollout.workers import begin_steps
from allweather.wrappers.transform import Info, Sample, Transform, stack

Columns = dict[str, np.ndarray]
Preprocess = Callable[[Any, Sequence[Info]], Any]
Record = Callable[[Any, Info], dict[str, Any]]
# From the policy's poses to the fallen ones that an adapter meets after a mistake.
NOISE_STRENGTHS = (0.0, 1.0, 0.2, 0.6, 0.1, 2.0, 0.4, 0.8)
NOISE_CORRELATION = 0.7


@dataclass
class Episode:
    """One episode. Row 0 is the reset; row t holds o_t and the action and reward that led to it.

    Attributes:
        index: Its place in the batch.
        seed: What `env.reset` was given.
        rows: `actions`, `rewards`, `terminated` and whatever else was recorded, by step.
        info: The `info` of its last step.
        outcome: What its steps told of success.
    """

    index: int
    seed: int
    rows: list[dict[str, Any]]
    info: Info = field(default_factory=dict)
    outcome: Success = field(default_factory=Success)

    @property
    def success(self) -> bool | None:
        """Whether it ended in success, if the environment tells."""
        return self.outcome.at_end

    @property
    def length(self) -> int:
        """The number of agent steps."""
        return len(self.rows) - 1

    @property
    def total_reward(self) -> float:
        """The undiscounted return."""
        return float(sum(row["rewards"] for row in self.rows))

    def columns(self) -> Columns:
        """Returns the rows as arrays whose first axis is time, with floats as float32."""
        arrays = {key: np.array([row[key] for row in self.rows]) for key in self.rows[0]}
        return {
            key: a.astype(np.float32) if a.dtype.kind == "f" else a for key, a in arrays.items()
        }


def run_episodes(
    envs: Sequence[gym.Env],
    seeds: Sequence[int],
    policy: Policy,
    *,
    transforms: Sequence[Transform] = (),
    watch_policy: Transform | None = None,
    preprocess: Preprocess | None = None,
    record: Record | None = None,
    max_steps: int | None = None,
    on_step: Callable[[int], None] | None = None,
    until: Callable[[], bool] | None = None,
    turn: contextlib.AbstractContextManager[Any] | None = None,
) -> Iterator[Episode]:
    """Runs one episode for each seed, and yields each as it ends.

    Args:
        envs: At least as many environments as seeds.
        seeds: Each fixes its episode's start, its corruption and the policy's random stream.
        policy: Acts in all of them at once.
        transforms: Change each new observation in turn, before it is recorded or acted on.
        watch_policy: Is then shown it as the policy is, after any wrappers of the user's.
        preprocess: Makes the policy's input from the stacked observations and their infos.
        record: Picks what to keep of each observation and its info.
        max_steps: Cuts the episodes off after so many agent steps.
        on_step: Is told how many episodes take each step. Workers step while it runs.
        until: Cuts the episodes off once it is true.
        turn: A lock to hold while the policy acts, if other threads run it too.
    """
    rngs = [derive_rng(seed, "policy") for seed in seeds]
    obs: list[Any] = [None] * len(seeds)
    no_action = np.zeros(envs[0].action_space.shape or (), np.float32)
    first_row = {"actions": no_action, "rewards": 0.0, "terminated": False}
    episodes = [Episode(index, seed, [dict(first_row)]) for index, seed in enumerate(seeds)]

    if taps := [tap for env in envs if (tap := getattr(env, "tap", None))]:
        # A user's wrappers come after the transforms, which therefore run inside the environments.
        for member, tap in enumerate(taps):
            tap.attach(member, transforms)
        transforms = ()

    def observe(samples: list[Sample]) -> None:
        for transform in transforms:
            transform(samples)
        if watch_policy:
            watch_policy(samples)
        for sample in samples:
            episode = episodes[sample.member]
            obs[sample.member] = sample.obs
            episode.info = info = sample.info | sample.added
            if not sample.is_first:
                episode.outcome.read(info)
            if record:
                episode.rows[-1] |= record(sample.obs, info)

    observe([Sample(i, *envs[i].reset(seed=seed), is_first=True) for i, seed in enumerate(seeds)])
    running, state = episodes, None
    try:
        while running:
            # An ended episode keeps its place in the batch, so the policy's state lines up.
            batch, infos = stack(obs), [episode.info for episode in episodes]
            if infos[0].get("restarted") and len(infos) == 1:
                state = None
            if preprocess:
                batch = preprocess(batch, infos)
            with turn or contextlib.nullcontext():
                actions, state = policy.step(policy.read(batch, infos), state, rngs)
            members = [episode.index for episode in running]
            results = begin_steps([envs[i] for i in members], [actions[i] for i in members])
            if on_step:
                on_step(len(running))
            stop = until is not None and until()
            samples = []
            ended = set()
            for i, result in zip(members, results(), strict=True):
                next_obs, reward, terminated, truncated, info = result
                samples.append(Sample(i, next_obs, info))
                row = {"actions": actions[i], "rewards": float(reward), "terminated": terminated}
                episodes[i].rows.append(row)
                if terminated or truncated or stop or episodes[i].length == max_steps:
                    ended.add(i)
            observe(samples)
            yield from (episode for episode in running if episode.index in ended)
            running = [episode for episode in running if episode.index not in ended]
    finally:
        policy.finish()


def noisy_episodes(
    envs: Sequence[gym.Env], policy: Policy, seed: int, purpose: str, start: int = 0, **options: Any
) -> Iterator[Episode]:
    """Yields episodes without end, under each strength of noise. `options` are `run_episodes`'s."""
    for first in itertools.count(start, len(envs)):
        numbers = range(first, first + len(envs))
        strengths = [NOISE_STRENGTHS[number % len(NOISE_STRENGTHS)] for number in numbers]
        seeds = [episode_seed(seed, purpose, number) for number in numbers]
        noisy = NoisyPolicy(policy, strengths, NOISE_CORRELATION, envs[0].action_space)
        yield from run_episodes(envs, seeds, noisy, **options)
