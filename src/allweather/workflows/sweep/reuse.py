"""Whether a job's results were made from what it would read now, and setting aside those not."""

import contextlib
import functools
import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from allweather.adapter.runtime import HUB_PREFIX, Adapter
from allweather.compute.weights import Weights, shipped_files, weights_file
from allweather.core import files
from allweather.core.errors import AllweatherError
from allweather.core.fingerprint import module_hash, partial_hash
from allweather.core.global_rngs import GlobalRngs
from allweather.core.imports import import_object, wrap_user_errors
from allweather.core.locks import LOCK, BusyError
from allweather.core.runs import SUPERSEDED, set_aside
from allweather.corruptions.suites import RESERVED, get_suite, suite_parts
from allweather.envs.make import find_task
from allweather.envs.registry import base_name
from allweather.envs.task import EnvConfig, Task
from allweather.policies.load import load_policy, suit_policy
from allweather.rollout.check import fingerprint
from allweather.workflows.inputs import (
    PATHS,
    Inputs,
    agent_inputs,
    changes,
    environment_inputs,
    named_files,
    option_hash,
    read_inputs,
    restorer_sample,
)
from allweather.workflows.sweep.code import code_of, is_code
from allweather.workflows.sweep.jobs import COMMANDS, INPUTS, LOG, RECORD, Job, listed

log = logging.getLogger(__name__)

CONFIRMED = "the first release"
"""Marks the inputs of a job that the first release did, and that has been found unchanged."""

_ADAPTERS = ("adapter", "eval_adapter", "guide", "specialist", "init")
_NAMES = ("task", "agent", "preset", "suite", "suites", "tuples", "split", "scene", "render")
_WORDS = ("random", "reference", "script", "simulator", "auto", "info", "mujoco", "colour", "none")
# What the names of inputs start with that are not the user's.
_RESULT = "the result of "
_SHIPPED = "allweather's "
# Each imported object with its hash from before it ran, as running may change what it holds.
_first_seen: dict[int, tuple[object, str]] = {}


class Reader:
    """Hashes what jobs read, and each thing once."""

    def __init__(self) -> None:
        self._hash = functools.cache(option_hash)
        self._module = functools.cache(module_hash)
        self._task = functools.cache(lambda name, options: find_task(name, *json.loads(options)))
        self._environment = functools.cache(lambda t: environment_inputs(*t.configure(EnvConfig())))
        self._agent = functools.cache(_agent_of)
        self._policy = functools.cache(_policy_hash)
        self._adapter = functools.cache(_adapter_hash)

    def is_current(self, job: Job, dry_run: bool = False) -> bool:
        """Whether all that a finished job read is known to be unchanged."""
        old = read_inputs(job.folder / INPUTS)
        new = self.stored(job)
        if old and changes(old, new):
            return False
        downloads = any(_is_on_hub(value) for _, value in _written(job))
        if not (dry_run and (downloads or code_of(job))):
            try:
                new |= self.loaded(job)
            except AllweatherError:  # as on a login node without OpenGL; the job will see
                return dry_run
        return is_untouched(job, new) if old is None else not changes(old, new)

    def stored(self, job: Job) -> Inputs:
        """Hashes a job's files and the source of its modules. It imports nothing."""
        inputs: Inputs = {f"the code of {name}": self._module(name) for name in code_of(job)}
        return inputs | {name: self._hash(key, path) for name, key, path in _files(job)}

    def loaded(self, job: Job) -> Inputs:
        """Hashes what shows only once a job's code is imported: its values, and what it does."""
        options = job.options
        inputs: Inputs = {}
        task = None
        if "task" in options:
            task = self._task(options["task"], job.task_options)
            inputs |= self._environment(task)
        for key, value in _written(job):
            name = f"what the {key} {value} does"
            if key == "agent":
                inputs |= agent_inputs(value)
            elif key == "policy" and task and is_code(value):
                inputs[name] = self._policy(value, task)
            elif key in _ADAPTERS and (is_code(value) or _is_on_hub(value)):
                inputs[name] = self._adapter(value)
            elif key in ("masks", "preprocess") and is_code(value):
                inputs[name] = _state_hash(value)
            elif key in ("policy", "run") and (agent := self._agent(_path(value))):
                inputs |= agent_inputs(agent)
        # The suites come last, as those modules may register some.
        for name in job.suites:
            suite = get_suite(name)
            owner = _SHIPPED if _is_built_in(name) else "the "
            inputs[f"{owner}suite {name}"] = suite.hash() + suite.code
        return inputs


def is_untouched(job: Job, inputs: Inputs) -> bool:
    """Judges a finished job of the first release, which kept no hashes."""
    needs = (read_inputs(need.folder / INPUTS) for need in job.needs)
    if not all(theirs is None or CONFIRMED in theirs for theirs in needs):
        return False
    users = [name for name in inputs if not name.startswith((_RESULT, _SHIPPED))]
    command = COMMANDS[job.command]
    if command.resumes:  # it can check for itself, which is surer than the times of files
        return not users
    paths = {name: [path] for name, _, path in _files(job)}
    for suite in job.suites:
        parts = [Path(part) for part in suite_parts(suite) if not _is_built_in(part)]
        paths[f"the suite {suite}"] = parts
    written = (job.folder / command.result).stat().st_mtime
    return all(name in paths and max(map(_last_change, paths[name])) < written for name in users)


def _last_change(path: Path) -> float:
    if not path.exists():
        return math.inf
    inside = [one for folder, _, found in files.walk(path) for one in (folder, *found)]
    return max(max(s.st_mtime, s.st_ctime) for s in map(os.lstat, [path.resolve(), *inside]))


def set_job_aside(job: Job, reason: str) -> None:
    """Moves a job's results to a hidden folder, which no report reads. The caller has the lock."""
    names = {path.name for path in job.folder.iterdir()} - {SUPERSEDED, LOCK, LOG, "slurm"}
    # If this is cut short, the job is not done, and still has the hashes that have it set aside.
    folder = set_aside(job.folder, [RECORD, *(names - {RECORD, INPUTS}), INPUTS])
    log.warning("%s: %s. Its earlier results are now in %s.", job.id, reason, folder)


def set_dependants_aside(job: Job, jobs: Sequence[Job]) -> None:
    """Sets aside what was made from an earlier result of a job, even if it is not run again now."""
    name = _RESULT + job.id
    result_hash = functools.cache(lambda key: option_hash(key, job.result))
    for other in jobs:
        if job not in other.needs:
            continue
        if (old := read_inputs(other.folder / INPUTS)) is None:
            is_stale = other.has_result() and (job.folder / SUPERSEDED).exists()
        else:
            key = [key for key, value in _written(other) if value is job][-1]
            is_stale = bool(changes(old, {name: result_hash(key)}))
        if is_stale:
            with contextlib.suppress(BusyError), files.locked_folder(other.folder):
                set_job_aside(other, f"{name} has changed")
                set_dependants_aside(other, jobs)


def _files(job: Job) -> Iterator[tuple[str, str, Path]]:
    """Yields each file or folder that a job reads, with its name as an input and its option."""
    for key, value in _written(job):
        if isinstance(value, Job):
            yield _RESULT + value.id, key, value.result
        elif shipped := _shipped_file(key, value, job):
            yield f"{_SHIPPED}{key} {value}", key, shipped
        elif key in PATHS:
            if value not in _WORDS and _path(value).exists():
                yield f"the {key} {value}", key, _path(value)
        elif key not in _NAMES:
            yield from ((f"the file {path}", key, path) for path in named_files(value))


def _written(job: Job) -> Iterator[tuple[str, Any]]:
    for key, values in job.options.items():
        yield from ((key, value) for value in listed(values) if value is not None)


def _path(value: Job | str) -> Path:
    return value.result if isinstance(value, Job) else Path(value).expanduser()


def _is_on_hub(value: object) -> bool:
    return isinstance(value, str) and value.startswith(HUB_PREFIX)


def _is_built_in(suite: str) -> bool:
    return all(part.partition("@")[0] in RESERVED for part in suite_parts(suite))


def _shipped_file(key: str, value: object, job: Job) -> Path | None:
    if (key, value) == ("policy", "reference") and job.task:
        return shipped_files("policies").get(base_name(job.task))
    return shipped_files("adapters").get(str(value)) if key in _ADAPTERS else None


def _agent_of(policy: Path) -> str | None:
    """The agent whose code runs a stored policy."""
    try:
        return Weights.load(weights_file(policy, "policy"), "policy").config.get("agent")
    except AllweatherError:  # it is another kind of policy, or its job will say what is wrong
        return None


def _state_hash(source: str) -> str:
    """Hashes what `module:name` holds, such as the weights that it has read."""
    target = import_object(source, "code")
    if id(target) not in _first_seen:
        _first_seen[id(target)] = target, partial_hash(target)
    with wrap_user_errors(f"Creating {source}"), GlobalRngs(0):
        state = getattr(target(), "__dict__", None) if isinstance(target, type) else None
    return partial_hash(_first_seen[id(target)][1], state)


def _policy_hash(source: str, task: Task) -> str:
    """Adds a policy's first actions, which show a file that it reads only as it runs."""
    state = _state_hash(source)
    # It may need more of the job's options. If it is broken, the job will say so.
    with contextlib.suppress(AllweatherError), GlobalRngs(0):
        policy = load_policy(source, task)
        return partial_hash(state, fingerprint(*suit_policy(policy, task, EnvConfig()), policy))
    return state


def _adapter_hash(source: str) -> str | None:
    """Of a user's restorer, adds what it does to a test frame."""
    state = _state_hash(source) if is_code(source) else None
    with GlobalRngs(0):
        adapter = Adapter.load(source, None, "cpu")
    return partial_hash(state, restorer_sample(adapter)) if state else adapter.hash
