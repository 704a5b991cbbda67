"""`train`: from an agent's name to its run folder."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from allweather.agents.base import Setup
from allweather.agents.registry import get_agent
from allweather.core.devices import describe_device, keep_freed_memory, pick_device
from allweather.core.errors import check_int
from allweather.core.files import StrPath
from allweather.core.memory import check_fits
from allweather.core.presets import resolve_preset
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.envs.simulator import Scene
from allweather.envs.speed import describe_rendering
from allweather.envs.tasks import make, task_name
from allweather.rollout.policy import PolicySpec
from allweather.training.loop import replay_rows, run_stage

log = logging.getLogger(__name__)


def train(
    agent: str,
    task: str,
    out: StrPath,
    *,
    suite: str = "clean",
    scene: Scene = "full",
    size: int | None = None,
    action_repeat: int | None = None,
    preset: str = "default",
    seed: int = 0,
    device: str = "auto",
    **settings: Any,
) -> Path:
    """Trains an agent. The same call resumes it from its last checkpoint.

    Args:
        agent: The algorithm: distill, which learns from the simulator's true state.
        task: The task, such as walker-walk.
        out: The run folder. It serves as a policy once training is over.
        suite: What corrupts the frames in training.
        scene: What the policy sees: the full scene, or the foreground on black.
        size: The side of a frame. The default is the task's own.
        action_repeat: Env steps to an agent step. The default is the task's own.
        preset: The agent's settings: default, or debug, which runs in seconds.
        seed: Fixes the initial weights, the episodes and the batches.
        device: auto, cpu, cuda or cuda:N.
        **settings: Departures from the preset, such as `env_steps`.

    Returns:
        The run folder.
    """
    entry = get_agent(agent)
    resolved = resolve_preset(entry.presets, preset, settings)
    where = pick_device(device)
    check_int("seed", seed, 0)
    with make(task, suite, scene, size, action_repeat, split="train") as env:
        frame_size = env.get_wrapper_attr("simulator").size
        repeat = env.get_wrapper_attr("action_repeat")
        facts = provenance(describe_device(where), seed=seed, **describe_rendering(env))
    spec = PolicySpec(task_name(task), frame_size, scene, action_repeat=repeat)
    config = {
        "agent": agent,
        "task": spec.task,
        "suite": suite,
        "scene": scene,
        "size": frame_size,
        "action_repeat": repeat,
        "seed": seed,
        **dataclasses.asdict(resolved),
    }
    stages = entry.stages(resolved, Setup(spec, suite, where, Path(out)))
    for stage in stages:
        replay_bytes = replay_rows(stage) * stage.row_bytes
        check_fits("The replay", replay_bytes, "Make the replay or the frames smaller.")
        log.info("The %s's replay takes up to %.0f MiB.", stage.name, replay_bytes / 2**20)
    keep_freed_memory()
    outputs = ["metrics.jsonl", *(f"{stage.name}.safetensors" for stage in stages)]
    with open_run(out, "train", config, facts, outputs) as run, torch.random.fork_rng(devices=[]):
        for stage in stages:
            run_stage(stage, run, seed, where, facts)
    return run.path
