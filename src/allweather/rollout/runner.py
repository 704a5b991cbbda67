"""Running a batch of episodes in step, so that networks see one batch a step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.seeds import derive_rng
from allweather.rollout.batches import stack
from allweather.rollout.policy import Policy
from allweather.rollout.workers import RemoteEnv

Info = dict[str, Any]
Columns = dict[str, np.ndarray]
See = Callable[[Any, Sequence[Info]], Any]
Record = Callable[[Any, Info], dict[str, Any]]


@dataclass
class Episode:
    """One episode. Row 0 is the reset; row t holds o_t and the action and reward that led to it.

    Attributes:
        index: Its place in the batch.
        seed: What `env.reset` was given.
        rows: `actions`, `rewards`, `terminated` and whatever else was recorded, by step.
        info: The `info` of its last step.
        success: The last `is_success` or `success` in any step's `info`, if there was one.
    """

    index: int
    seed: int
    rows: list[dict[str, Any]] = field(default_factory=list)
    info: Info = field(default_factory=dict)
    success: bool | None = None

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
    see: See | None = None,
    record: Record | None = None,
    max_steps: int | None = None,
    on_step: Callable[[int], None] | None = None,
    until: Callable[[], bool] | None = None,
) -> Iterator[Episode]:
    """Runs one episode for each seed, and yields each as it ends.

    Args:
        envs: At least as many environments as seeds.
        seeds: Each fixes its episode's start, its corruption and the policy's random stream.
        policy: Acts in all of them at once.
        see: Makes the policy's input from the stacked observations and their infos.
        record: Picks what to keep of each observation and its info.
        max_steps: Cuts the episodes off after so many agent steps.
        on_step: Is told how many episodes take each step. Workers step while it runs.
        until: Cuts the episodes off once it is true.
    """
    rngs = [derive_rng(seed, "policy") for seed in seeds]
    starts = [env.reset(seed=seed) for env, seed in zip(envs, seeds, strict=False)]
    obs, infos = [start[0] for start in starts], [start[1] for start in starts]
    running = [Episode(index, seed) for index, seed in enumerate(seeds)]

    def add_row(episode: Episode, action: np.ndarray, reward: float, terminated: bool) -> None:
        episode.info = infos[episode.index]
        if (success := episode.info.get("is_success", episode.info.get("success"))) is not None:
            episode.success = bool(success)
        kept = record(obs[episode.index], episode.info) if record else {}
        episode.rows.append({"actions": action, "rewards": reward, "terminated": terminated} | kept)

    for episode in running:
        add_row(episode, np.zeros(envs[0].action_space.shape or (), np.float32), 0.0, False)
    state = None
    while running:
        # An episode that has ended keeps its place in the batch, so the policy's state lines up.
        batch = stack(obs)
        actions, state = policy.step(see(batch, infos) if see else batch, state, rngs)
        stepping, running = running, []
        results = [_begin_step(envs[e.index], actions[e.index]) for e in stepping]
        if on_step:
            on_step(len(stepping))
        stop = until is not None and until()
        for episode, result in zip(stepping, results, strict=True):
            i = episode.index
            obs[i], reward, terminated, truncated, infos[i] = result()
            add_row(episode, actions[i], float(reward), terminated)
            if terminated or truncated or stop or episode.length == max_steps:
                yield episode
            else:
                running.append(episode)


def _begin_step(env: gym.Env, action: np.ndarray) -> Callable[[], Any]:
    if isinstance(env, RemoteEnv):
        return env.begin_step(action)
    return functools.partial(env.step, action)
