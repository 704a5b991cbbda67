"""`train`: from an agent's name to its run folder."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Annotated, Any

import torch
from annotated_types import Interval

from allweather.adapter.backends.base import Output
from allweather.adapter.runtime import Adapter, open_adapter, output_for
from allweather.agents.base import PresetFrames, Stage, stored_spec
from allweather.agents.registry import get_agent
from allweather.agents.schedule import Schedule
from allweather.agents.setup import Setup
from allweather.compute.acceleration import Acceleration
from allweather.compute.devices import describe_device, keep_freed_memory, pick_device
from allweather.core.bounds import Count, Minutes, Natural, checked, log_departures, resolve_preset
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.imports import require
from allweather.core.machine import check_fits
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.backgrounds import for_seed
from allweather.corruptions.suites import get_suite, stored_suite
from allweather.data.episodes import StoredEpisodes
from allweather.envs.external.task import pop_env_options
from allweather.envs.make import TaskSource, find_task
from allweather.envs.simulated import describe_rendering
from allweather.envs.simulator import Scene
from allweather.envs.task import EnvConfig, task_clips
from allweather.media.frames import check_size
from allweather.rollout.policy import PolicySpec, RandomPolicy
from allweather.rollout.runner import run_episodes
from allweather.training.loop import run_stage
from allweather.training.plan import Plan, Start
from allweather.workflows.command import command
from allweather.workflows.inputs import check_training_inputs, training_inputs

log = logging.getLogger(__name__)

DEFAULT_UPDATES = 10_000
ONLINE_ONLY = {*vars(Schedule())} - {"episode_steps", "batch_size", "eval_every", "eval_episodes"}


@checked
def resolve(
    agent: str,
    task: TaskSource,
    out: StrPath,
    *,
    suite: str = "clean",
    scene: Scene = "full",
    size: int | None = None,
    action_repeat: int | None = None,
    preset: str = "default",
    seed: Natural = 0,
    device: str = "auto",
    minutes: Minutes | None = None,
    adapter: StrPath | Adapter | None = None,
    adapter_output: Output | None = None,
    init: StrPath | None = None,
    data: StrPath | None = None,
    updates: Count | None = None,
    backgrounds: StrPath | None = None,
    fixed_pixels: bool = False,
    workers: Annotated[int, Interval(ge=0, le=64)] | None = None,
    eager: bool = False,
    tensorboard: bool = False,
    **settings: Any,
) -> Plan:
    """Trains an agent. The same call resumes it from its last checkpoint.

    It refuses a run whose files or code have changed since, such as its teacher or its environment.

    Args:
        agent: One that learns from pixels, such as dreamerv3, tdmpc2, drqv2, svea or belief, or
            distill, which learns from the simulator's true state.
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
    task = find_task(task, pop_env_options(settings))
    chosen = resolve_preset(entry.presets, preset, settings)
    where = pick_device(device)
    if tensorboard:
        require("tensorboard", "Writing for TensorBoard")
    start = None if init is None else Start.load(Path(init), agent)
    earlier = stored_spec(start.policy) if start else PolicySpec()
    stored = None if data is None else StoredEpisodes(data, task.name)
    if stored:
        given = {
            "suite": suite not in ("clean", stored.suite),
            "scene": scene != "full",
            "action_repeat": action_repeat not in (None, stored.repeat),
            "adapter": adapter is not None,
        }
        if unused := [*filter(given.get, given), *(ONLINE_ONLY & settings.keys())]:
            raise InputError(
                f"{stored.path} fixes the frames, and `updates` is the budget. Leave out "
                f"{', '.join(sorted(unused))}."
            )
        if suite != stored.suite:
            suite = stored_suite(stored.suite, stored.path)
        action_repeat = stored.repeat
    elif updates is not None:
        raise InputError("`updates` is the budget with `data`. Without it, give `env_steps`.")

    adapter = open_adapter(adapter, adapter_output, device, task.name)
    if adapter and start and not adapter.output_was_chosen:
        adapter = adapter.with_output(output_for(earlier.scene))
    frames = entry.frames.get(preset, PresetFrames())
    env = EnvConfig(
        suite=get_suite(suite),
        scene=scene,
        action_repeat=action_repeat,
        clips=for_seed(task_clips(task.name, [suite], backgrounds, "train"), seed),
        fixed_pixels=fixed_pixels or frames.fixed_pixels,
    )
    default_size = earlier.size or env.suite.size or chosen.frame_size(task.size, frames.side)
    setup = Setup.of(
        task,
        env,
        check_size(default_size if size is None else size),
        earlier.action_repeat or chosen.repeat(task),
        adapter,
        device=where,
        folder=Path(out),
        acceleration=Acceleration.choose(where, eager),
    )
    resolved = chosen.for_task(setup)
    stages = list(entry.stages(resolved, setup))
    if stored and not stages[-1].online:
        raise InputError(f"{agent} cannot learn from stored episodes. Leave `data` out.")
    if stored and (needed := stages[0].make_learner().sampler.length) > stored.rows:
        raise InputError(
            f"{agent} learns from {needed} steps in a row, and {stored.path} has only "
            f"{stored.rows}. Collect more frames."
        )
    config = {
        "agent": agent,
        "task": task.name,
        "suite": suite,
        "scene": scene,
        "size": setup.spec.size,
        "action_repeat": setup.config.action_repeat or 1,
        "seed": seed,
        "minutes": minutes,
        "adapter": adapter and (adapter.hash or adapter.name),
        "adapter_output": adapter and adapter.output,
        "init": start and start.policy.hash,
        "suite_hash": task.suite_hash(env),
        **task.settings,
        "data": stored and stored.hash,
        "updates": stored and (updates or DEFAULT_UPDATES),
        **dataclasses.asdict(resolved),
    }
    return Plan(setup, stages, config, preset, chosen, start, stored, workers, tensorboard)


def run(plan: Plan) -> Path:
    setup = plan.setup
    stages = plan.stages
    log_departures(plan.preset, get_agent(plan.config["agent"]).presets[plan.preset], plan.settings)
    adapted = setup.adapter.warnings(setup.task.name, setup.config.scene) if setup.adapter else []
    for warning in (*setup.task.warnings, *adapted):
        log.warning("%s", warning)
    if camera := setup.task.cameras[0].name:
        log.info("The agent sees the camera %s, and nothing else.", camera)
    inputs = training_inputs(plan)
    # What fails in the first step, or in loading `start`, is refused before the folder is taken.
    with setup.env_factory()() as env:
        policy = RandomPolicy(env.action_space)
        next(run_episodes([env], [0], policy, transforms=setup.transforms(), max_steps=1))
        rendering = describe_rendering(env)
    facts = provenance(
        describe_device(setup.device), seed=plan.config["seed"], preset=plan.preset, **rendering
    )
    if plan.start:
        facts["init"] = plan.start.policy.provenance
    devices = [_place_replay(stage, plan.replay_rows(stage), setup.device) for stage in stages]
    keep_freed_memory()
    outputs = ["metrics.jsonl", *(f"{stage.name}.safetensors" for stage in stages)]
    with torch.random.fork_rng(devices=[]):
        if plan.start and len(stages) == 1:
            plan.start.fill(stages[0].make_learner())
        with open_run(setup.folder, "train", plan.config, facts, outputs) as folder:
            check_training_inputs(folder.path, inputs)
            for stage, device in zip(stages, devices, strict=True):
                run_stage(plan, stage, folder, device, facts)
    return folder.path


train = command(resolve, run)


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
