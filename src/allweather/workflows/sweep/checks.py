"""Checking jobs before any starts: each command's `resolve`, on stand-ins for what is to come."""

import functools
import json
import logging
import re
from pathlib import Path
from typing import Any

from allweather.adapter.runtime import HUB_PREFIX, Adapter
from allweather.compute.devices import pick_device
from allweather.core.errors import AllweatherError, InputError
from allweather.core.files import StrPath
from allweather.core.fingerprint import module_hash
from allweather.corruptions.backgrounds import open_clips
from allweather.corruptions.suites import SUITES, Video, suite_parts
from allweather.envs import requirements
from allweather.envs.external.task import pop_env_options
from allweather.envs.make import find_task, task_name
from allweather.envs.registry import plays_clips
from allweather.envs.task import Task
from allweather.fitting.data import DataSpec
from allweather.policies.load import load_policy, trained_task
from allweather.rollout.policy import PolicySpec, RandomPolicy
from allweather.workflows.sweep.code import code_of
from allweather.workflows.sweep.file import Table
from allweather.workflows.sweep.jobs import Job, listed, logging_to, workflow

log = logging.getLogger(__name__)

# An option whose file is still to come is left out, with those that depend on it. Any of them may
# decide whether a teacher suits.
_TEACHING = ("teacher", "rehearse", "teacher_share")
_DEPENDANTS = {
    "adapter": ("adapter_output", *_TEACHING),
    "eval_adapter": (),
    "data": ("updates", *_TEACHING),
    **dict.fromkeys(("init", "teacher", "base", "specialist", "guide"), _TEACHING),
}
# Checking takes no GPU, and leaves it to a job whether it fits in the memory of its machine.
_OVERRIDES: dict[str, Table] = {
    "train": {"device": "cpu"},
    "fit": {"device": "cpu"},
    "evaluate": {"device": "cpu"},
    "probe": {"frames": 1},
}
_PATHS = ("data", "videos", "teacher", "base", "run", "vecnormalize")


def shows_video(job: Job) -> bool:
    """Whether clips are shown in a job's frames, by a suite or by the task itself."""
    options = job.options
    if job.command != "fit" and options.get("data"):
        return False
    # Only a suite's first part can change the scene, and then it is no file and names no code.
    suites = [*job.suites, *options.get("eval_suites", ())]
    firsts = [SUITES.get(suite_parts(suite)[0]) for suite in suites]
    if any(first and isinstance(first.scene, Video) for first in firsts):
        return True
    return "task" in options and plays_clips(task_name(options["task"], options.get("env_kwargs")))


class Checker:
    """Checks jobs, each after those that it needs. The arguments are `sweep`'s.

    Each task, policy, adapter and folder of clips is opened once, and jobs that differ only in
    their seed are resolved once.
    """

    def __init__(self, dry_run: bool, slurm: bool, backgrounds: StrPath | None) -> None:
        self._dry_run = dry_run
        self._runs_here = not dry_run and not slurm
        self._backgrounds = backgrounds
        self._task = functools.cache(self._find_task)
        self._policy = functools.cache(load_policy)
        self._adapter = functools.cache(Adapter.load)
        self._clips = functools.cache(open_clips)
        self._module = functools.cache(module_hash)
        self._resolved: dict[str, Any] = {}
        # What stands for each job's result: a `PolicySpec`, a collection's plan, or None.
        self._results: dict[Job, Any] = {}

    def check(self, job: Job) -> None:
        """Refuses what its command would. If it shows clips, it gets the sweep's backgrounds."""
        _check_paths(job)
        if shows_video(job) and self._backgrounds is not None:
            job.options.setdefault("backgrounds", str(self._backgrounds))
        if self._dry_run and (code := code_of(job)):
            for source in code:
                if self._module(source) is None:
                    raise InputError(
                        f"There is no module for {source}. Put it in the current folder, or "
                        "install it."
                    )
            self._results[job] = None
            return
        # The task and the policy come first, as their modules may register suites.
        sources = self._open_sources(job)
        described = [job.command, job.options | {"seed": 0}]
        key = json.dumps(described, default=lambda need: id(self._results[need]))
        if key not in self._resolved:
            with logging_to(logging.NullHandler()):  # the job will log the same
                self._resolved[key] = self._resolve(job, sources)
        self._results[job] = self._resolved[key]

    def _find_task(self, source: str, options: str) -> Task | None:
        """Returns None for a task that this machine cannot build, and need not."""
        try:
            return find_task(source, *json.loads(options))
        except AllweatherError as error:
            if isinstance(error, InputError) or self._runs_here:
                raise
            if not self._dry_run:  # Slurm's nodes run this Python
                requirements.require_task(source)
            log.warning("The jobs of %s are checked only in part. %s", source, error)
            return None

    def _open_sources(self, job: Job) -> Table:
        """Returns the job's task and its policy, or what stands for that."""
        options = job.options
        if job.command == "fit":
            return {}
        name = options.get("task") or trained_task(self._policy(Path(options["run"])))
        task = self._task(name, job.task_options)
        source = options.get("policy")
        if source in (None, "random") or (source, job.command) == ("script", "collect"):
            return {"task": task}
        if not isinstance(source, Job) and not _is_zip(source):
            return {"task": task, "policy": self._policy(source, task or name)}
        if task is None:
            return {"task": task}
        policy = RandomPolicy(task.action_space)
        if isinstance(source, Job) and job.command != "probe":
            policy.name = source.id
            policy.spec = self._results[source] or PolicySpec()
        return {"task": task, "policy": policy}

    def _resolve(self, job: Job, sources: Table) -> Any:
        """Calls the command's `resolve`, and returns what stands for the job's result."""
        device = job.options.get("device", "auto")
        if self._runs_here or not re.fullmatch(r"cuda(:\d+)?", device):
            pick_device(device)
        command = job.command
        arguments = self._arguments(job) | sources
        if command != "fit" and arguments["task"] is None:
            return None
        if isinstance(job.options.get("run"), Job):
            # A probe needs the weights. An evaluation opens all else that it does.
            command = "evaluate"
            arguments = {key: arguments.get(key) for key in ("task", "adapter", "backgrounds")}
            policy = sources.get("policy", "random")
            arguments |= {"policy": policy, "suites": job.suites, "video": False}
        try:
            plan = workflow(command).resolve(**arguments | _OVERRIDES.get(command, {}))
        except AllweatherError as error:
            if " --" not in str(error):
                raise
            examples = 'data = ["@frames"] or video = false'
            raise type(error)(f"{error} In a sweep file, write flags as in {examples}.") from None
        if command == "train":
            return plan.setup.spec
        # An SB3 zip decides the size of the frames, and has not been opened.
        return plan if command == "collect" and not _is_zip(job.options["policy"]) else None

    def _arguments(self, job: Job) -> Table:
        """The job's arguments, with its files opened, and without those that are still to come."""
        options = job.options
        arguments = job.arguments
        pop_env_options(arguments)
        arguments.pop("preprocess", None)
        if _is_zip(options.get("policy")):
            arguments.pop("vecnormalize", None)
            arguments.pop("stochastic", None)
        for key, dependants in _DEPENDANTS.items():
            if any(map(_is_pending, listed(options.get(key)))):
                arguments = {k: v for k, v in arguments.items() if k not in (key, *dependants)}
        policy = options.get("policy")
        if job.command == "fit" and (_is_pending(policy) or _is_zip(policy)):
            arguments = {k: v for k, v in arguments.items() if k not in ("policy", "trust")}
            arguments.pop("vecnormalize", None)
        if job.command == "fit" and options.get("data") and "data" not in arguments:
            data = [self._results[d] if isinstance(d, Job) else d for d in listed(options["data"])]
            known = [item if isinstance(item, str) else item.data for item in data if item]
            arguments["data"] = known or DataSpec((32, 32), has_masks=True, task="any")
        if isinstance(init := options.get("init"), Job) and (spec := self._results[init]):
            arguments["size"] = options.get("size") or spec.size
        if job.command == "train" and isinstance(options.get("data"), Job):
            arguments.setdefault("suite", *options["data"].suites)
        if adapter := arguments.get("adapter"):
            arguments["adapter"] = self._adapter(adapter, None, "cpu", job.task)
        if backgrounds := arguments.get("backgrounds"):
            split = "test" if job.command in ("evaluate", "probe") else "train"
            arguments["backgrounds"] = self._clips(backgrounds, options.get("split", split))
        if job.command == "evaluate" and not self._runs_here:
            arguments["video"] = False
        return arguments


def _is_pending(value: object) -> bool:
    """Whether a value is a job's result, or a file on the Hub: checking downloads nothing."""
    return isinstance(value, Job) or (isinstance(value, str) and value.startswith(HUB_PREFIX))


def _is_zip(source: object) -> bool:
    """A zip may need trust, and so run code, which is left to the job that asks for it."""
    return isinstance(source, str) and source.lower().endswith(".zip") and Path(source).is_file()


def _check_paths(job: Job) -> None:
    for key in (*_PATHS, "init") if job.command == "train" else _PATHS:
        for path in listed(job.options.get(key)):
            is_path = isinstance(path, str) and (key, path) != ("teacher", "script")
            if is_path and not Path(path).expanduser().exists():
                raise InputError(
                    f"There is no {key} at {path!r}. Give a path from the current folder, or a "
                    'stage as "@name".'
                )
