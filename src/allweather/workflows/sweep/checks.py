"""Checking the values of jobs' options before any starts, with the commands' own checks."""

import functools
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from allweather.adapter.runtime import Adapter
from allweather.agents.registry import get_agent
from allweather.agents.setup import Setup
from allweather.compute import hub
from allweather.compute.devices import pick_device
from allweather.core.errors import InputError, check_choice, check_int, check_range
from allweather.core.extras import require
from allweather.core.presets import resolve_preset
from allweather.corruptions.backgrounds import SPLITS
from allweather.corruptions.scenes import Video
from allweather.corruptions.suites import get_suite
from allweather.envs import requirements
from allweather.envs.external.options import ENV_OPTIONS
from allweather.envs.make import find_task, task_name
from allweather.envs.registry import plays_clips
from allweather.envs.task import EnvConfig, task_clips
from allweather.evaluation.severity import plan_severities
from allweather.fitting.loop import MAX_MINUTES
from allweather.fitting.recipe import PRESETS
from allweather.media.clips import check_video_support
from allweather.media.frames import check_size
from allweather.policies.load import load_policy
from allweather.workflows.sweep.jobs import Job, listed, with_tuples
from allweather.workflows.sweep.options import settings_of

MAX_EPISODES, MAX_BATCH, MAX_WORKERS, MAX_FRAMES = 10_000, 256, 64, 200_000
_COUNTS = {
    "seed": (0, math.inf),
    "episodes": (1, MAX_EPISODES),
    "batch": (1, MAX_BATCH),
    "workers": (0, MAX_WORKERS),
    "max_frames": (2, math.inf),
    **dict.fromkeys(("frames", "episode_steps", "action_repeat", "updates"), (1, math.inf)),
}
_PATHS = ("data", "videos", "teacher", "run", "vecnormalize")
_NAMES = {("guide", "simulator"), ("teacher", "script")}


def suites_of(job: Job) -> list[str]:
    """The suites that a job's frames are corrupted by."""
    options = job.options
    if job.command in ("evaluate", "fit"):
        return options.get("suites", ["vdcs"])
    suite = options.get("tuples" if job.command == "collect" else "suite")
    if suite is None and isinstance(options.get("run"), Job):
        return suites_of(options["run"])
    return [suite or "clean"]


def shows_video(job: Job) -> bool:
    """Whether clips are shown in a job's frames, by a suite or by the task itself."""
    if job.command != "fit" and job.options.get("data"):
        return False
    swapped = any(isinstance(get_suite(suite).scene, Video) for suite in suites_of(job))
    return swapped or plays_clips(_task_name(job))


def _task_name(job: Job) -> str:
    """Names the task with its options, or nothing for a job that has no environment."""
    task, given = job.options.get("task"), {"env_kwargs": job.options.get("env_kwargs")}
    return "" if task is None else task_name(task, given["env_kwargs"])


def check_simulators(jobs: Iterable[Job]) -> None:
    """Refuses tasks whose optional simulator is not installed."""
    for simulator in {
        (job.task or "").partition("-")[0] for job in jobs
    } & requirements.VERSIONS.keys():
        requirements.require(simulator)


class Checker:
    """Checks jobs, and opens each file, task and folder of clips once.

    Args:
        here: Whether the jobs will run on this machine, which must then have their devices.
    """

    def __init__(self, here: bool) -> None:
        self._here = here
        self._task = functools.cache(_open_task)
        self._policy = functools.cache(self._check_policy)
        self._adapter = functools.cache(_check_adapter)
        self._clips = functools.cache(task_clips)

    def sources(self, job: Job) -> None:
        """Checks the task and the policy. Their modules may register suites, so this is first."""
        options = job.options
        if "task" in options:
            given = {key: options[key] for key in ENV_OPTIONS if key in options}
            task = options["task"], json.dumps(given)
            self._task(*task)
            if isinstance(options.get("policy"), str):
                self._policy(options["policy"], task)

    def values(self, job: Job) -> None:
        """Checks all else."""
        options = {key: value for key, value in job.options.items() if value is not None}
        for key in options.keys() & _COUNTS.keys():
            check_int(key, options[key], *_COUNTS[key])
        for key in options.keys() & {"minutes", "max_minutes"}:
            check_range(key, options[key], 0.001, MAX_MINUTES)
        if "size" in options:
            check_size(options["size"])
        self._check_device(options.get("device", "auto"))
        self._check_files(job.command, options)
        suites = suites_of(job)
        for suite in suites:
            get_suite(suite)
        check_choice("split", options.get("split", "train"), SPLITS)
        if "backgrounds" in options and not isinstance(options.get("run"), str):
            split = "test" if job.command in ("evaluate", "probe") else "train"
            shown = _task_name(job), tuple(suites), options["backgrounds"]
            self._clips(*shown, options.get("split", split))
        if "adapter_output" in options and "adapter" not in options:
            raise InputError("`adapter_output` needs an adapter. Name one, or leave it out.")
        if job.command == "train":
            _check_training(job)
        elif job.command == "fit":
            _check_fit(job)
        elif job.command == "probe":
            check_int("frames", options.get("frames", 1), 1, MAX_FRAMES)
        elif job.command == "evaluate":
            plan_severities(suites, options.get("severities", ()))
            if options.get("video", True) and self._here:
                check_video_support("set video = false")

    def _check_device(self, device: str) -> None:
        if self._here or not re.fullmatch(r"cuda(:\d+)?", device):
            pick_device(device)

    def _check_files(self, command: str, options: Mapping[str, Any]) -> None:
        paths = [*_PATHS, *["init"] * (command == "train")]
        for key in (key for key in paths if key in options):
            for path in listed(options[key]):
                if isinstance(path, str) and (key, path) not in _NAMES and not Path(path).exists():
                    raise InputError(
                        f"There is no {key} at {path!r}. Give a path from the current folder, "
                        'or a stage as "@name".'
                    )
        for key in ("adapter", "specialist", "guide", *["init"] * (command == "fit")):
            source = options.get(key)
            if isinstance(source, str) and (key, source) not in _NAMES:
                self._adapter(source, options.get("task"))

    def _check_policy(self, source: str, task: tuple[str, str]) -> None:
        # A zip is unpickled as it is loaded, which is left to the job that asks for it.
        is_zip = source.lower().endswith(".zip") and Path(source).is_file()
        if source != "random" and not is_zip:
            load_policy(source, self._task(*task))


def _open_task(name: str, options: str) -> Any:
    given = json.loads(options)
    named = task_name(name, given.get("env_kwargs"))
    return named if named.startswith("robo") else find_task(name, given)


def _check_adapter(source: str, task: str | None) -> None:
    if not source.startswith(hub.PREFIX):  # checking downloads nothing
        Adapter.load(source, device="cpu", task=task)


def _settings(job: Job) -> dict[str, Any]:
    changes = with_tuples(settings_of(job.command, job.options))
    return {key: str(v.result) if isinstance(v, Job) else v for key, v in changes.items()}


def _check_training(job: Job) -> None:
    options = job.options
    presets = get_agent(options["agent"]).presets
    chosen = resolve_preset(presets, options.get("preset", "default"), _settings(job), quiet=True)
    if options.get("tensorboard"):
        require("tensorboard", "Writing for TensorBoard")
    if options.get("size") is not None:
        # Whether the networks take such frames depends on neither the actions nor the episodes.
        chosen.for_task(Setup.of(find_task("toy-dot"), EnvConfig(), check_size(options["size"])))


def _check_fit(job: Job) -> None:
    options = job.options
    if bool(options.get("data")) == bool(options.get("videos")):
        raise InputError('Give either `data`, such as ["@frames"], or `videos`.')
    preset = options.get("preset", "compact")
    recipe = resolve_preset(PRESETS, preset, _settings(job), quiet=True)
    if options.get("minutes") is not None and recipe.steps != PRESETS[preset].steps:
        raise InputError("Give the budget in steps or in minutes, not both.")
