"""`collect`: recording clean frames, foregrounds and masks as an episode file."""

import collections
import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from pydantic import TypeAdapter

from allweather.core.bounds import Count, Natural, NonNegative, checked
from allweather.core.errors import InputError
from allweather.core.files import StrPath, check_replaceable, claimed
from allweather.core.fingerprint import partial_hash
from allweather.core.machine import cpu_name
from allweather.core.progress import progress
from allweather.core.provenance import __version__, provenance
from allweather.corruptions.backgrounds import for_seed
from allweather.corruptions.suites import get_suite
from allweather.data.observations import dump_observation
from allweather.data.parts import Parts, Views, open_parts
from allweather.data.spool import Spool, open_spool
from allweather.envs.external.task import Preprocess
from allweather.envs.make import TaskSource, find_task
from allweather.envs.simulated import describe_rendering
from allweather.envs.simulator import RenderMode
from allweather.envs.task import EnvConfig, Task, frame_size, task_clips
from allweather.fitting.data import IMAGES, DataSpec
from allweather.media.frames import resize_masks
from allweather.policies.load import (
    TIMEOUT,
    PolicySource,
    Seconds,
    load_policy,
    policy_warnings,
    suit_policy,
)
from allweather.rollout.check import Findings, check_run, fingerprint, open_episode
from allweather.rollout.cores import Cores, WorkerCount, open_cores
from allweather.rollout.instructions import carrying
from allweather.rollout.policy import Policy, ScriptPolicy
from allweather.rollout.runner import Columns, Episode, Info, noisy_episodes
from allweather.workflows.command import command
from allweather.wrappers.cameras import Camera

log = logging.getLogger(__name__)

BATCH = 4
LANES = 3  # so that two run while a third is written
EPISODE_STEPS = 124
MIN_LONG_EPISODES = 8
MAX_PARTS = 200


@dataclass(frozen=True)
class Plan:
    """A collection: `policy` in the environment `config` of `task`. The rest is `collect`'s."""

    task: Task
    config: EnvConfig
    policy: Policy
    out: Path
    frames: int
    episode_steps: int
    seed: int
    max_minutes: float
    tuples: str | None
    overwrite: bool
    workers: int | None

    @property
    def data(self) -> DataSpec:
        """What the file will hold."""
        return DataSpec(self.task.size, self.task.has_masks(self.config), self.task.name)


@checked
def resolve(
    task: TaskSource,
    policy: PolicySource,
    out: StrPath,
    *,
    frames: Count = 5000,
    episode_steps: Count | None = None,
    size: int | None = None,
    render: RenderMode = "fast",
    seed: Natural = 0,
    max_minutes: NonNegative | None = None,
    overwrite: bool = False,
    workers: WorkerCount | None = None,
    tuples: str | None = None,
    backgrounds: StrPath | None = None,
    split: str = "train",
    vecnormalize: StrPath | None = None,
    preprocess: Preprocess | None = None,
    trust: bool = False,
    stochastic: bool = False,
    chunk: Count | None = None,
    instruction: str | None = None,
    policy_timeout: Seconds = TIMEOUT,
    **env_options: Any,
) -> Plan:
    """Records clean frames and masks for `fit`, from a policy under action noise of many strengths.

    The file appears only when it is whole. After a stop, the same command carries on.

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
        workers: Processes that step the environments, or 0 for none. The results are the same.
            The default is one for each core, where that saves time.
        tuples: A suite. Also stores each frame as that suite shows it, which makes the paper's
            fixed dataset, and the episodes that world models learn from offline. Only for
            registered tasks.
        backgrounds: A folder of clips, if that suite or RoboDesk's TV shows any.
        split: The share of the backgrounds to use: train, test or all.
        vecnormalize: The VecNormalize file of an SB3 zip.
        preprocess: Your own wrappers, as module:function from environment to environment. The
            policy sees what they give, and the camera's own frames are stored.
        trust: Lets an SB3 file or a LeRobot checkpoint run code that it names.
        stochastic: Samples an SB3 policy's actions.
        chunk: How many actions of each chunk are used before the policy is asked again.
        instruction: What the policy is told to do, in place of the observation's or the info's.
        policy_timeout: The seconds that a policy server may take to answer.
        **env_options: For your own environment, the fields of `EnvOptions`.
    """
    task = find_task(task, env_options, preprocess)
    check_replaceable(Path(out), overwrite)
    if tuples is not None and not task.has_state:
        raise InputError("Fixed tuples are for the built-in tasks. Leave `tuples` out.")
    if policy == "script" and not Path("script").exists():
        policy = ScriptPolicy(task.require_script())
    policy = load_policy(
        policy,
        task,
        "cpu",
        vecnormalize,
        trust=trust,
        stochastic=stochastic,
        chunk=chunk,
        instruction=instruction,
        timeout=policy_timeout,
    )
    config = EnvConfig(
        suite=get_suite(tuples or "clean"),
        size=frame_size(size),
        render=render,
        clips=for_seed(task_clips(task.name, [tuples or "clean"], backgrounds, split), seed),
        masks=True,
        state=True,
        monitored=True,
    )
    task, config = suit_policy(policy, task, config)
    # A late phase of an unknown task may look like no other, so its episodes run long.
    long_episode = max(frames // len(task.cameras) // MIN_LONG_EPISODES, 1)
    steps = episode_steps or (EPISODE_STEPS if task.has_state else long_episode)
    minutes = math.inf if max_minutes is None else max_minutes
    options = frames, steps, seed, minutes, tuples, overwrite, workers
    return Plan(task, config, policy, Path(out), *options)


def run(plan: Plan) -> Path:
    with claimed(plan.out, plan.overwrite):
        key, findings = _key(plan), _check(plan)
        with open_parts(plan.out, f"{key}-{findings.batch}") as parts:
            task, counters = plan.task, parts.counters
            if counters.rows:
                log.info("Carrying on from %d frames.", counters.rows)
            header = _header(plan)
            _gather(plan, findings, parts)
            parts.join(plan.out, header if task.has_state else header | {"groups": counters.groups})
    log.info("Saved %s: %d frames in %d episodes.", plan.out, counters.rows, counters.episodes)
    return plan.out


collect = command(resolve, run)


def _check(plan: Plan) -> Findings:
    task = plan.task
    findings = check_run(task, plan.config, plan.policy, BATCH if task.lightweight else 1)
    for warning in (*policy_warnings(plan.policy, task.name), *findings.warnings):
        log.warning("%s", warning)
    if not plan.data.has_masks:
        log.warning(
            "%s has no masks, so only the repair is trained, and the adapter will give no "
            "foreground. To supply them, pass --masks module:function.",
            task.name,
        )
    return findings


def _header(plan: Plan) -> dict[str, Any]:
    task, config = plan.task, plan.config
    header = {"task": task.name, "policy": plan.policy.name, **task.settings}
    header["provenance"] = provenance(cpu_name(), seed=plan.seed)
    if not task.has_state:
        return header | {"layouts": TypeAdapter(list[Camera]).dump_python(list(task.cameras))}
    with open_episode(task, config, plan.seed) as env:
        header["provenance"] |= describe_rendering(env)
    return header | {
        "action_repeat": config.action_repeat,
        "render": config.render,
        "tuples": plan.tuples,
        "split": config.clips and config.clips.split,
    }


def _key(plan: Plan) -> str:
    """Hashes all that the episodes depend on. Call it before the policy has run."""
    task, config, policy = plan.task, plan.config, plan.policy
    return partial_hash(
        (__version__, policy.hash or partial_hash(policy), fingerprint(task, config, policy)),
        (task.name, task.settings, config.size, config.render, config.action_repeat),
        (plan.tuples, config.suite.hash(), config.suite.code, config.clips and config.clips.hash),
        (plan.seed, plan.frames, plan.episode_steps),
    )


def _gather(plan: Plan, findings: Findings, parts: Parts) -> None:
    """Adds parts until there are enough frames. Each ends with a batch, where a run can go on."""
    counters = parts.counters

    def is_enough() -> bool:
        late = counters.seconds > 60 * plan.max_minutes and counters.episodes % findings.batch == 0
        return counters.episodes >= 2 and (counters.rows >= plan.frames or late)

    with (
        _open_batches(plan, findings, parts) as batches,
        progress("Collecting frames", plan.frames, counters.rows) as bar,
    ):
        while not is_enough():
            full = counters.rows + plan.frames / MAX_PARTS
            with parts.adding() as add:
                while counters.rows < full and not is_enough():
                    for views in next(batches):
                        add(views)
                        bar.update(counters.rows)
                        if is_enough():
                            break


@contextlib.contextmanager
def _open_batches(
    plan: Plan, findings: Findings, parts: Parts
) -> Iterator[Iterator[Iterator[Views]]]:
    """Yields batches of episodes without end, from where the parts have got to."""
    task, size, done = plan.task, findings.batch, parts.counters
    starts = [(plan.seed, done.episodes // size if findings.counts_resets else 0)] * size
    # Lanes take turns with the batches, which suits only a task whose seed leaves no past behind.
    lanes = LANES if task.lightweight and plan.policy.reentrant else 1
    steps = max(plan.frames - done.rows, 0)
    with contextlib.ExitStack() as closing:
        spools = closing.enter_context(contextlib.ExitStack())  # they outlive the lanes
        cores = closing.enter_context(
            open_cores(task, [plan.config], plan.workers, size, lanes, steps)
        )
        stations = [
            (
                closing.enter_context(cores.open(task, plan.config, starts)),
                spools.enter_context(open_spool(parts.folder)),
            )
            for _ in range(cores.lanes)
        ]

        def batch(first: int, envs: Sequence[gym.Env], spool: Spool) -> Iterator[Views]:
            spool.clear()
            for episode in itertools.islice(_episodes(plan, envs, first, spool, cores), size):
                yield _views(episode.columns(), spool)

        def batches() -> Iterator[Iterator[Views]]:
            turns = zip(itertools.count(done.episodes, size), itertools.cycle(stations))
            while True:  # only those that are sure to be needed run ahead
                needed = math.ceil((plan.frames - done.rows) / (size * (plan.episode_steps + 1)))
                some = itertools.islice(turns, max(needed, 1))
                yield from cores.overlap(batch(first, *station) for first, station in some)

        yield batches()


def _episodes(
    plan: Plan, envs: Sequence[gym.Env], start: int, spool: Spool, cores: Cores
) -> Iterator[Episode]:
    """Where the task knows its frames without the suite, the policy acts on those."""
    task, policy = plan.task, plan.policy
    key = "foreground" if policy.spec.scene == "foreground" else "clean"
    key = "state" if isinstance(policy, ScriptPolicy) else key

    def truth(obs: Any, infos: Sequence[Info]) -> np.ndarray:
        return np.stack([info[key] for info in infos])

    return noisy_episodes(
        envs,
        policy,
        plan.seed,
        "collect",
        start,
        preprocess=truth if task.has_state else None,
        record=functools.partial(_record_truth if task.has_state else _record_cameras, plan, spool),
        max_steps=plan.episode_steps,
        turn=cores.turn,
    )


def _record_truth(plan: Plan, spool: Spool, obs: np.ndarray, info: Info) -> dict[str, Any]:
    images = {"frames": info["clean"], "foreground": info["foreground"], "masks": info["mask"]}
    row = {"states": info["state"]}
    if plan.tuples:
        images["degraded"] = obs
        # The mode is for audit: `fit` never reads it.
        row["audit_mode"] = np.bytes_(info["corruption"].encode())
        row["audit_severity"] = info["severity"]
        row |= {f"{key}s": info[key] for key in ("distractor", "background") if key in info}
    return row | {name: [spool.put(f"{name}/0", image)] for name, image in images.items()}


def _record_cameras(plan: Plan, spool: Spool, obs: Any, info: Info) -> dict[str, Any]:
    """Keeps each camera's newest frame and its mask, at that camera's size, and all else seen."""
    row, obs = collections.defaultdict(list), info.get("camera_obs", obs)
    for number, camera in enumerate(plan.task.cameras):
        frame = camera.read(obs)[-1]
        row["frames"].append(spool.put(f"frames/{number}", frame))
        if plan.data.has_masks:
            mask = resize_masks(info["mask"][camera.name][None], frame.shape[:2])[0]
            row["masks"].append(spool.put(f"masks/{number}", mask))
    return {**row, "observations": dump_observation(carrying(obs, info))}


def _views(columns: Columns, spool: Spool) -> Views:
    """Makes an episode of each camera. A column of images is (T, cameras) offsets in the spool."""
    images = [name for name in IMAGES if name in columns]
    return [
        {**columns, **{name: spool.column(f"{name}/{i}", columns[name][:, i]) for name in images}}
        for i in range(columns["frames"].shape[1])
    ]
