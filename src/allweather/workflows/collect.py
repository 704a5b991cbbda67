"""`collect`: recording clean frames, foregrounds and masks as an episode file."""

import contextlib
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
from allweather.data.episodes import write_episodes
from allweather.envs.external.task import OwnTask, TaskSource, name_of, resolve_task
from allweather.envs.robosuite.scripts import script_for
from allweather.envs.simulator import RenderMode
from allweather.envs.speed import describe_rendering
from allweather.envs.tasks import make, task_clips
from allweather.media.frames import resize_frames, resize_masks
from allweather.policies.load import PolicySource, load_policy, policy_warnings
from allweather.rollout.policy import NoisyPolicy, Policy, ScriptPolicy
from allweather.rollout.runner import Columns, Episode, Info, Record, run_episodes

log = logging.getLogger(__name__)

# From the policy's own poses to the fallen ones that an adapter meets after a mistake.
NOISE_STRENGTHS = (0.0, 1.0, 0.2, 0.6, 0.1, 2.0, 0.4, 0.8)
EPISODE_STEPS = 124
MIN_OWN_EPISODES = 8


def collect(
    task: TaskSource,
    policy: PolicySource,
    out: StrPath,
    *,
    frames: int = 5000,
    episode_steps: int | None = None,
    size: int | None = None,
    render: RenderMode = "fast",
    seed: int = 0,
    max_minutes: float | None = None,
    overwrite: bool = False,
    tuples: str | None = None,
    backgrounds: StrPath | None = None,
    split: str = "train",
    vecnormalize: StrPath | None = None,
    **env_options: Any,
) -> Path:
    """Records clean frames and masks for `fit`, from a policy under action noise of many strengths.

    Args:
        task: A task such as walker-walk, a Gymnasium id, or module:factory.
        policy: reference, random, a run folder, a policy file, an SB3 zip, or module:name; or on
            a robosuite task, script, which acts from the true state.
        out: The HDF5 file to write.
        frames: How many to record, rounded up to whole episodes, of which there are at least two.
        episode_steps: Where episodes are cut off. Short ones give more starts, and a finer split.
            The default is 124; in your own environment, an eighth of the frames.
        size: The side of a frame, for a policy that has no size of its own.
        render: fast or exact.
        seed: Fixes the episodes. They are never those of an evaluation, whatever its seed.
        max_minutes: Stops early, at the end of a batch of episodes, after this long.
        overwrite: Replaces the file if it exists.
        tuples: A suite. Also stores each frame as that suite shows it, which makes the paper's
            fixed dataset, and the episodes that world models learn from offline. Only for the
            built-in tasks.
        backgrounds: A folder of clips, if that suite or RoboDesk's TV shows any.
        split: The share of the backgrounds to use: train, test or all.
        vecnormalize: The VecNormalize file of an SB3 zip. Both are unpickled, so trust them.
        **env_options: For your own environment, the fields of `EnvOptions`.

    Returns:
        The file.
    """
    minutes = check_range(
        "max_minutes", math.inf if max_minutes is None else max_minutes, 0, math.inf
    )
    deadline = time.monotonic() + 60 * minutes
    task, path = resolve_task(task, env_options), Path(out)
    check_int("frames", frames, 1)
    if episode_steps is not None:
        check_int("episode_steps", episode_steps, 1)
    check_int("seed", seed, 0)
    check_replaceable(path, overwrite)
    if tuples is not None and isinstance(task, OwnTask):
        raise InputError("Fixed tuples are for the built-in tasks. Leave `tuples` out.")
    clips = task_clips(name_of(task), [tuples or "clean"], backgrounds, split)
    scripted = policy == "script" and not Path("script").exists()
    driver = (
        ScriptPolicy(script_for(name_of(task)))
        if scripted
        else load_policy(policy, task, "cpu", vecnormalize)
    )
    for doubt in policy_warnings(driver, name_of(task)):
        log.warning("%s", doubt)
    spec = driver.spec
    if size and spec.size and spec.size != (size, size):
        raise InputError(f"The policy takes frames of size {spec.size}. Leave `size` out.")
    header: dict[str, Any] = {"task": name_of(task), "policy": driver.name}
    episodes = rows = 0
    interrupt = None
    with contextlib.ExitStack() as closing:
        if own := task.sized(size, spec.size) if isinstance(task, OwnTask) else None:
            envs = [closing.enter_context(own.make(masks=True))]
            # A late phase of the user's task may look like no other, so episodes run long.
            steps = episode_steps or max(frames // len(own.survey.cameras) // MIN_OWN_EPISODES, 1)
            header |= own.describe() | {"groups": []}
            header["provenance"] = provenance(cpu_name(), seed=seed)
        else:
            name, sides, repeat = name_of(task), spec.size or size, spec.action_repeat
            count, steps = 4 if driver.batched else 1, episode_steps or EPISODE_STEPS
            envs = [
                make(
                    name,
                    tuples or "clean",
                    "full",
                    sides,
                    repeat,
                    render,
                    True,
                    clips,
                    state=True,
                )
                for _ in range(count)
            ]
            header |= {
                "action_repeat": envs[0].get_wrapper_attr("action_repeat"),
                "render": render,
                "tuples": tuples,
                "split": clips and clips.split,
                "provenance": provenance(cpu_name(), seed=seed, **describe_rendering(envs[0])),
            }
        driver.check_spaces(envs[0].observation_space, envs[0].action_space)
        if own and not own.masker:
            log.warning(
                "%s has no masks, so only the repair is trained, and the adapter will give no "
                "foreground. To supply them, pass --masks module:function.",
                own.name,
            )
        add = closing.enter_context(write_episodes(path, header))
        bar = closing.enter_context(progress("Collecting frames", frames))
        try:
            for episode in _noisy_episodes(envs, driver, seed, steps, own, bool(tuples)):
                for columns in _by_camera(episode.columns()) if own else [episode.columns()]:
                    add(columns)
                    if own:
                        header["groups"].append(episodes)
                    rows += len(episode.rows)
                episodes += 1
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
    envs: Sequence[gym.Env],
    policy: Policy,
    seed: int,
    steps: int,
    own: OwnTask | None,
    tuples: bool,
) -> Iterator[Episode]:
    def see(obs: Any, infos: Sequence[Info]) -> Any:
        scene = "foreground" if policy.spec.scene == "foreground" else "clean"
        key = "state" if isinstance(policy, ScriptPolicy) else scene
        return obs if own else np.stack([info[key] for info in infos])

    record = _record_cameras(own) if own else _record_tuples if tuples else _record_truth
    for first in itertools.count(step=len(envs)):
        numbers = range(first, first + len(envs))
        strengths = [NOISE_STRENGTHS[number % len(NOISE_STRENGTHS)] for number in numbers]
        seeds = [episode_seed(seed, "collect", number) for number in numbers]
        noisy = NoisyPolicy(policy, strengths, 0.7, own.survey.action_space if own else None)
        yield from run_episodes(envs, seeds, noisy, preprocess=see, record=record, max_steps=steps)


def _record_truth(obs: np.ndarray, info: Info) -> dict[str, Any]:
    kept = {"foreground": info["foreground"], "masks": info["mask"], "states": info["state"]}
    return {"frames": info["clean"], **kept}


def _record_tuples(obs: np.ndarray, info: Info) -> dict[str, Any]:
    """The mode is for audit: `fit` never reads it."""
    audit = {
        "audit_mode": np.bytes_(info["corruption"].encode()),
        "audit_severity": info["severity"],
    }
    audit |= {f"{key}s": info[key] for key in ("distractor", "background") if key in info}
    return _record_truth(obs, info) | {"degraded": obs, **audit}


def _record_cameras(own: OwnTask) -> Record:
    """Keeps each camera's newest frame and its mask, all at the size of the largest."""
    cameras, size = own.survey.cameras, own.frame_size

    def record(obs: Any, info: Info) -> dict[str, Any]:
        kept = {"frames": np.concatenate([resize_frames(c.read(obs)[-1:], size) for c in cameras])}
        if own.masker:
            masks = [resize_masks(info["mask"][c.name][None], size) for c in cameras]
            kept["masks"] = np.concatenate(masks)
        return kept

    return record


def _by_camera(columns: Columns) -> Iterator[Columns]:
    """Makes an episode of each camera, from columns whose images have the camera as axis 1."""
    images = [name for name in ("frames", "masks") if name in columns]
    for camera in range(columns["frames"].shape[1]):
        yield columns | {name: columns[name][:, camera] for name in images}
