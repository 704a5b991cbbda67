"""`collect`: recording clean frames, foregrounds and masks as an episode file."""

import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError, check_int, check_range
from allweather.core.files import StrPath, check_replaceable
from allweather.core.progress import progress
from allweather.core.provenance import cpu_name, provenance
from allweather.core.seeds import episode_seed
from allweather.envs.simulator import RenderMode
from allweather.envs.speed import describe_rendering
from allweather.envs.tasks import make, task_name
from allweather.policies.load import PolicySource, load_policy
from allweather.rollout.episodes import write_episodes
from allweather.rollout.policy import NoisyPolicy, Policy
from allweather.rollout.runner import Episode, Info, run_episodes

log = logging.getLogger(__name__)

# From the policy's own poses to the fallen ones that an adapter meets after a mistake.
NOISE_STRENGTHS = (0.0, 1.0, 0.2, 0.6, 0.1, 2.0, 0.4, 0.8)


def collect(
    task: str,
    policy: PolicySource,
    out: StrPath,
    *,
    frames: int = 5000,
    episode_steps: int = 124,
    size: int | None = None,
    render: RenderMode = "fast",
    seed: int = 0,
    max_minutes: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Records clean frames and masks for `fit`, from a policy under action noise of many strengths.

    Args:
        task: The task, such as walker-walk.
        policy: reference, random, a run folder, a policy file, or module:name.
        out: The HDF5 file to write.
        frames: How many to record, rounded up to whole episodes, of which there are at least two.
        episode_steps: Where episodes are cut off. Short ones give more starts, and a finer split.
        size: The side of a frame, for a policy that has no size of its own.
        render: fast or exact.
        seed: Fixes the episodes. They are never those of an evaluation, whatever its seed.
        max_minutes: Stops early, at the end of a batch of episodes, after this long.
        overwrite: Replaces the file if it exists.

    Returns:
        The file.
    """
    minutes = check_range(
        "max_minutes", math.inf if max_minutes is None else max_minutes, 0, math.inf
    )
    deadline = time.monotonic() + 60 * minutes
    task, path = task_name(task), Path(out)
    check_int("frames", frames, 1)
    check_int("episode_steps", episode_steps, 1)
    check_int("seed", seed, 0)
    check_replaceable(path, overwrite)
    driver = load_policy(policy, task)
    spec = driver.spec
    if size and spec.size and spec.size != (size, size):
        raise InputError(f"The policy takes frames of size {spec.size}. Leave `size` out.")
    envs = [
        make(task, "clean", "full", spec.size or size, spec.action_repeat, render, True, state=True)
        for _ in range(4 if driver.batched else 1)
    ]
    header = {
        "task": task,
        "policy": driver.name,
        "action_repeat": envs[0].get_wrapper_attr("action_repeat"),
        "render": render,
        "provenance": provenance(cpu_name(), seed=seed, **describe_rendering(envs[0])),
    }
    episodes = rows = 0
    interrupt = None
    with write_episodes(path, header) as add, progress("Collecting frames", frames) as bar:
        try:
            for episode in _noisy_episodes(envs, driver, seed, episode_steps):
                add(episode.columns())
                episodes, rows = episodes + 1, rows + len(episode.rows)
                bar.update(rows)
                late = time.monotonic() > deadline and episodes % len(envs) == 0
                if episodes >= 2 and (rows >= frames or late):
                    break
        except KeyboardInterrupt as error:
            if episodes < 2:
                raise
            interrupt = error
    log.info("Saved %s: %d frames in %d episodes.", path, rows, episodes)
    if interrupt:
        raise interrupt
    return path


def _noisy_episodes(
    envs: Sequence[gym.Env], policy: Policy, seed: int, steps: int
) -> Iterator[Episode]:
    def see(obs: np.ndarray, infos: Sequence[Info]) -> np.ndarray:
        wants_foreground = policy.spec.scene == "foreground"
        return np.stack([info["foreground"] for info in infos]) if wants_foreground else obs

    def record(obs: np.ndarray, info: Info) -> dict[str, Any]:
        kept = {"foreground": info["foreground"], "masks": info["mask"], "states": info["state"]}
        return {"frames": obs, **kept}

    for first in itertools.count(step=len(envs)):
        numbers = range(first, first + len(envs))
        strengths = [NOISE_STRENGTHS[number % len(NOISE_STRENGTHS)] for number in numbers]
        seeds = [episode_seed(seed, "collect", number) for number in numbers]
        noisy = NoisyPolicy(policy, strengths, correlation=0.7)
        yield from run_episodes(envs, seeds, noisy, see=see, record=record, max_steps=steps)
