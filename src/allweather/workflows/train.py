"""`train`: from an agent's name to its run folder."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from allweather.adapter.backends.base import Output
from allweather.adapter.runtime import Adapter, open_adapter, output_for
from allweather.agents.base import PresetFrames, stored_spec
from allweather.agents.registry import get_agent
from allweather.agents.schedule import Schedule
from allweather.agents.setup import Setup
from allweather.compute.acceleration import Acceleration, Precision
from allweather.compute.devices import describe_device, pick_device, tuned
from allweather.core.bounds import Count, Minutes, Natural, checked, log_departures, resolve_preset
from allweather.core.errors import InputError
from allweather.core.files import StrPath, locked_folder
from allweather.core.imports import require
from allweather.core.machine import keep_freed_memory
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.backgrounds import for_seed
from allweather.corruptions.suites import Video, get_suite, stored_suite, suite_names
from allweather.data.episodes import StoredEpisodes
from allweather.envs.external.task import pop_env_options
from allweather.envs.make import TaskSource, find_task
from allweather.envs.simulated import describe_rendering
from allweather.envs.simulator import Scene
from allweather.envs.task import EnvConfig, task_clips
from allweather.media.frames import check_size
from allweather.rollout.cores import WorkerCount
from allweather.rollout.policy import PolicySpec, RandomPolicy
from allweather.rollout.runner import run_episodes
from allweather.training.budget import extend_budget
from allweather.training.evaluations import evaluation_setups
from allweather.training.loop import check_replay_fits, run_stage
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
    eval_suites: Sequence[str] = (),
    eval_adapter: StrPath | Adapter | None = None,
    workers: WorkerCount | None = None,
    eager: bool = False,
    precision: Precision | None = None,
    tensorboard: bool = False,
    **settings: Any,
) -> Plan:
    """Trains an agent. The same call resumes it from its last checkpoint.

    With a larger budget it carries on, even if it had finished. It refuses a run whose files or
    code have changed since, such as its teacher or its environment.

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
        eval_suites: What the periodic evaluation runs under, with the test clips. The default is
            the conditions of training.
        eval_adapter: A frozen adapter that stands in front of the agent in that evaluation alone.
        workers: Processes that step the environments, or 0 for none. The default is one for each
            environment on a GPU, and none on a CPU. The result does not depend on it.
        eager: On a GPU, does without bfloat16, compiling and CUDA graphs.
        precision: On a GPU, float32 or bfloat16. The default is the agent's published one.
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
    eval_suites = suite_names(eval_suites or ([suite] if eval_adapter else []))
    clips = task_clips(task.name, [suite, *eval_suites], backgrounds, "train")
    shows_clips = task.plays_clips or isinstance(get_suite(suite).scene, Video)
    env = EnvConfig(
        suite=get_suite(suite),
        scene=scene,
        action_repeat=action_repeat,
        clips=for_seed(clips, seed) if shows_clips else None,
        fixed_pixels=fixed_pixels or frames.fixed_pixels,
    )
    suite_size = env.suite.size and env.suite.size + chosen.margin
    default_size = earlier.size or suite_size or chosen.frame_size(task.size, frames.side)
    setup = Setup.of(
        task,
        env,
        check_size(default_size if size is None else size),
        earlier.action_repeat or chosen.repeat(task),
        adapter,
        device=where,
        folder=Path(out),
        acceleration=Acceleration.choose(where, eager, precision, chosen.precision),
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
    evaluations: dict[str, Setup] = {}
    if eval_suites:
        if not stages[-1].schedule.eval_every:
            raise InputError("This run has no periodic evaluation. Set --eval-every too.")
        eval_adapter = open_adapter(eval_adapter, None, device, task.name)
        shown = task.plays_clips or any(isinstance(get_suite(s).scene, Video) for s in eval_suites)
        evaluations = evaluation_setups(
            setup, eval_suites, eval_adapter, backgrounds if shown else None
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
    tested = evaluations[eval_suites[0]].adapter if evaluations else None
    config["eval_suites"] = {s: task.suite_hash(one.config) for s, one in evaluations.items()}
    config["eval_adapter"] = tested and (tested.hash or tested.name)
    options = workers, tensorboard, evaluations
    return Plan(setup, stages, config, preset, chosen, start, stored, *options)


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
    for tried in (*plan.evaluations.values(), setup):
        with tried.env_factory()() as env:
            policy = RandomPolicy(env.action_space)
            next(run_episodes([env], [0], policy, transforms=tried.transforms(), max_steps=1))
            rendering = describe_rendering(env)
    log.info("Running on %s.", describe_device(setup.device))
    facts = provenance(
        describe_device(setup.device), seed=plan.config["seed"], preset=plan.preset, **rendering
    )
    if plan.start:
        facts["init"] = plan.start.policy.provenance
    for stage in stages if setup.device.type != "cuda" else ():
        check_replay_fits(plan, stage)
    keep_freed_memory()
    outputs = ["metrics.jsonl", *(f"{stage.name}.safetensors" for stage in stages)]
    with torch.random.fork_rng(devices=[]), tuned(setup.device):
        if plan.start and len(stages) == 1:
            plan.start.fill(stages[0].make_learner())
        if (setup.folder / "config.json").exists():
            with locked_folder(setup.folder):
                extend_budget(plan, lambda: check_training_inputs(setup.folder, inputs))
        with open_run(setup.folder, "train", plan.config, facts, outputs) as folder:
            check_training_inputs(folder.path, inputs)
            for stage in stages:
                run_stage(plan, stage, folder, facts)
    return folder.path


train = command(resolve, run)
