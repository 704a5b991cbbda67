"""`train`: from an agent's name to its run folder."""

import dataclasses
import functools
import logging
import math
from pathlib import Path
from typing import Any

import torch

from allweather.adapter.runtime import Adapter, Output
from allweather.agents.base import Stage
from allweather.agents.registry import get_agent
from allweather.compute.acceleration import Acceleration
from allweather.compute.devices import describe_device, keep_freed_memory, pick_device
from allweather.core.errors import InputError, check_int, check_range
from allweather.core.files import StrPath
from allweather.core.memory import check_fits
from allweather.core.presets import resolve_preset
from allweather.core.provenance import cpu_cores, provenance
from allweather.core.runs import open_run
from allweather.corruptions.suites import get_suite
from allweather.envs.external.options import ENV_OPTIONS
from allweather.envs.external.task import OwnTask, TaskSource, name_of, resolve_task
from allweather.envs.simulator import Scene
from allweather.envs.tasks import task_clips
from allweather.media.frames import check_size
from allweather.rollout.policy import PolicySpec
from allweather.training.logger import check_tensorboard
from allweather.training.loop import StageConfig, Trainer, replay_rows, run_stage
from allweather.training.offline import ONLINE_ONLY, OfflineTrainer, open_offline
from allweather.training.start import Start
from allweather.training.worlds import World

log = logging.getLogger(__name__)

MAX_MINUTES = 100_000
MAX_WORKERS = 64
_CONDITIONS = ("suite", "scene", "adapter", "adapter_output", "data")


def train(
    agent: str,
    task: TaskSource,
    out: StrPath,
    *,
    suite: str = "clean",
    scene: Scene = "full",
    size: int | None = None,
    action_repeat: int | None = None,
    preset: str = "default",
    seed: int = 0,
    device: str = "auto",
    minutes: float | None = None,
    adapter: StrPath | Adapter | None = None,
    adapter_output: Output | None = None,
    init: StrPath | None = None,
    data: StrPath | None = None,
    updates: int | None = None,
    backgrounds: StrPath | None = None,
    fixed_pixels: bool = False,
    workers: int | None = None,
    eager: bool = False,
    tensorboard: bool = False,
    **settings: Any,
) -> Path:
    """Trains an agent. The same call resumes it from its last checkpoint.

    Args:
        agent: dreamerv3, tdmpc2, drqv2, svea, belief, denoised-mdp, tia or ifactor, which learn
            from pixels, or distill, which learns from the simulator's true state.
        task: A task such as walker-walk, a Gymnasium id, or module:factory.
        out: The run folder. It serves as a policy once training is over.
        suite: What corrupts the frames in training.
        scene: What the camera shows: the full scene, or the foreground on black.
        size: The side of a frame. The default is the agent's published one, or the task's own
            where that is smaller.
        action_repeat: Env steps to an agent step. The default is the published one.
        preset: The agent's settings, such as default, small for a CPU, or debug, which runs in
            seconds.
        seed: Fixes the initial weights, the episodes and the batches.
        device: auto, cpu, cuda or cuda:N.
        minutes: Stops after this long, unless the env steps run out first.
        adapter: A frozen adapter that repairs each frame before the agent sees it.
        adapter_output: What it gives. The default is what suits `init`, or else its own.
        init: An earlier run of the same agent, or its policy file, whose weights to start from.
        data: A file of `collect` to learn from offline, in place of the environment. The suite
            and the action repeat are then the file's.
        updates: The budget with `data`, by default 10,000.
        backgrounds: A folder of clips for a video suite, of which only the training split is used.
        fixed_pixels: Keeps the operators' lengths and counts as at 84 px, whatever the size.
        workers: Processes that step the environments, or 0 for none. The default is one for each
            environment on a GPU, and none on a CPU. The result does not depend on it.
        eager: On a GPU, does without bfloat16, compiling and CUDA graphs.
        tensorboard: Writes the metrics for TensorBoard too.
        **settings: Departures from the preset, such as `env_steps`, and for your own environment
            the fields of `EnvOptions`.

    Returns:
        The run folder.
    """
    entry = get_agent(agent)
    source = resolve_task(task, {key: settings.pop(key) for key in ENV_OPTIONS if key in settings})
    chosen = resolve_preset(entry.presets, preset, settings)
    fixed_pixels = fixed_pixels or chosen.fixed_pixels
    where, name = pick_device(device), name_of(source)
    check_int("seed", seed, 0)
    seconds = (
        math.inf if minutes is None else 60 * check_range("minutes", minutes, 1e-3, MAX_MINUTES)
    )
    if workers is not None:
        check_int("workers", workers, 0, MAX_WORKERS)
    if tensorboard:
        check_tensorboard()
    start = None if init is None else Start.load(Path(init), agent)
    earlier = start.spec if start else PolicySpec()
    offline = open_offline(data, updates, name)
    if offline:
        stored = offline.episodes
        given = {"suite": suite not in ("clean", stored.suite), "scene": scene != "full"}
        given |= {"action_repeat": action_repeat not in (None, stored.repeat)}
        given |= {
            "adapter": adapter is not None,
            **dict.fromkeys(ONLINE_ONLY & settings.keys(), True),
        }
        offline.refuse([key for key, value in given.items() if value])
        suite, action_repeat = stored.suite, stored.repeat
    world = World(
        source,
        get_suite(suite),
        scene,
        task_clips(name, [suite], backgrounds, "train"),
        fixed_pixels,
        _open_adapter(adapter, adapter_output, start, device, name, scene),
        earlier.size if size is None else check_size(size),
        earlier.action_repeat if action_repeat is None else action_repeat,
    ).settled(chosen)
    setup, rendering = world.survey()
    acceleration, repeat = Acceleration.choose(where, eager), world.repeat or 1
    setup = dataclasses.replace(setup, device=where, folder=Path(out), acceleration=acceleration)
    resolved = chosen.for_task(setup)
    stages = entry.stages(resolved, setup)
    if offline:
        offline.check(agent, stages)
    config = {
        "agent": agent,
        "task": name,
        "suite": suite,
        "scene": scene,
        "size": world.size,
        "action_repeat": repeat,
        "seed": seed,
        "minutes": minutes,
        "adapter": world.adapter and (world.adapter.hash or world.adapter.name),
        "adapter_output": world.adapter and world.adapter.output,
        "init": start and start.policy.hash,
        "suite_hash": world.suite.hash(fixed_pixels, world.clips.hash if world.clips else None),
        **(source.describe() if isinstance(source, OwnTask) else {}),
        "data": offline and offline.episodes.hash,
        "updates": offline and offline.updates,
        **dataclasses.asdict(resolved),
    }
    facts = provenance(describe_device(where), seed=seed, preset=preset, **rendering)
    facts |= {"init": start.policy.provenance} if start else {}
    described = {
        "agent": agent,
        "interface": world.interface and world.interface.describe(),
        "trained": {key: config[key] for key in _CONDITIONS} | {"fixed_pixels": fixed_pixels},
    }
    jobs = [
        StageConfig(
            seed,
            repeat,
            _place_replay(
                stage, offline.episodes.rows if offline else replay_rows(stage, repeat), where
            ),
            _usual_workers(stage, where) if workers is None else workers,
            seconds * stage.env_steps / sum(other.env_steps for other in stages),
            tensorboard,
            start if stage.name == "policy" else None,
            described if stage.name == "policy" else {},
            facts,
        )
        for stage in stages
    ]
    make_trainer = functools.partial(OfflineTrainer, offline) if offline else Trainer
    keep_freed_memory()
    outputs = ["metrics.jsonl", *(f"{stage.name}.safetensors" for stage in stages)]
    with torch.random.fork_rng(devices=[]):
        if start and len(stages) == 1:
            start(stages[0].make_learner())  # a misfit is refused before the folder is taken
        with open_run(out, "train", config, facts, outputs) as run:
            for stage, job in zip(stages, jobs, strict=True):
                run_stage(stage, run, job, make_trainer)
    return run.path


def _open_adapter(
    source: StrPath | Adapter | None,
    output: Output | None,
    start: Start | None,
    device: str,
    task: str,
    scene: Scene,
) -> Adapter | None:
    if source is None:
        if output:
            raise InputError("`adapter_output` needs an adapter. Name one, or leave it out.")
        return None
    adapter = source if isinstance(source, Adapter) else Adapter.load(source, None, device, task)
    if start and not output and not adapter.output_was_chosen:
        output = "foreground" if start.spec.scene == "foreground" else "restored"
    for doubt in adapter.warnings(task, scene):
        log.warning("%s", doubt)
    return adapter.with_output(output or adapter.output)


def _place_replay(stage: Stage, rows: int, device: torch.device) -> torch.device:
    """States the replay's size, and puts it on the GPU if half of its free memory will do."""
    size = rows * stage.row_bytes
    if device.type != "cuda" or size > torch.cuda.mem_get_info(device)[0] / 2:
        flag = "Lower --replay-rows or --size." if stage.online else ""
        check_fits("The replay", size, flag or "Make the replay or the frames smaller.")
        device = torch.device("cpu")
    place = " of the GPU" if device.type == "cuda" else ""
    log.info("The %s's replay takes up to %.0f MiB%s.", stage.name, math.ceil(size / 2**20), place)
    return device


def _usual_workers(stage: Stage, device: torch.device) -> int:
    """On a CPU the updates use every core already."""
    wanted = max(stage.episodes_per_round, stage.eval_episodes if stage.eval_every else 0)
    return min(wanted, cpu_cores() - 1) if device.type == "cuda" else 0
