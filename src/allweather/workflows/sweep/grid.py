"""From stages to jobs: every combination of a stage's options, joined to the jobs it refers to."""

import graphlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from allweather.core.errors import InputError, check_choice
from allweather.core.files import short_hash
from allweather.core.formats import original_settings
from allweather.envs.external.task import ENV_OPTIONS
from allweather.envs.make import task_name
from allweather.workflows.sweep.file import Stage, Table, located
from allweather.workflows.sweep.jobs import COMMANDS, Job, listed
from allweather.workflows.sweep.labels import given_labels, label
from allweather.workflows.sweep.options import read_options

MAX_JOBS = 10_000
MAX_PAIRS = 200 * MAX_JOBS
MAX_NAME_BYTES = 160
# The command whose result an option takes. `init` takes that of its job's command.
_TAKES = {
    **dict.fromkeys(("policy", "run", "teacher"), "train"),
    **dict.fromkeys(("adapter", "specialist", "guide"), "fit"),
    "data": "collect",
}
_TOO_MANY = f"A sweep has at most {MAX_JOBS:,} jobs. Make the grid smaller, or split the file."

# What a job comes from, which another must agree with to go with it: under "task" its task, if it
# has one, and under "@stage" the job of each stage that it was made from.
_Lineage = dict[str, Any]
# The parts of a folder's name, each under the stage and the key that gave it.
_Words = dict[tuple[str, str], str]


def expand(stages: Mapping[str, Stage], out: Path) -> list[Job]:
    """Lists the jobs of all stages, each after those that it needs, with their labels."""
    grid = _Grid(out)
    for stage in _in_order(stages):
        with located(stage.place):
            grid.add(stage)
    label(grid.jobs, stages)
    return list(grid.jobs)


def _in_order(stages: Mapping[str, Stage]) -> list[Stage]:
    """Checks the references between stages, and sorts the stages by them."""
    needs: dict[str, list[str]] = {name: [] for name in stages}
    for stage in stages.values():
        with located(stage.place):
            for key, value in stage.written():
                wanted = stage.command if key == "init" else _TAKES.get(key)
                for name in (v[1:] for v in listed(value) if wanted and _is_reference(v)):
                    check_choice("stage", name, stages)
                    if stages[name].command != wanted:
                        raise InputError(
                            f"{key} takes a stage of {wanted}, and @{name} is one of "
                            f"{stages[name].command}."
                        )
                    needs[stage.name].append(name)
    try:
        return [stages[name] for name in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        raise InputError(
            f"In {stages[cycle[0]].place}: {' needs '.join(cycle)}, so none can start. Break "
            "the circle."
        ) from None


class _Grid:
    def __init__(self, out: Path) -> None:
        self.jobs: dict[Job, tuple[str, str]] = {}  # each with its given labels
        self._out = out
        self._pairs = 0
        self._made: dict[str, dict[Job, _Lineage]] = {}
        self._words: dict[Job, _Words] = {}

    def add(self, stage: Stage) -> None:
        reference = f"@{stage.name}"
        made = self._made.setdefault(reference, {})
        variants = stage.variants or {"": {}}
        if len(variants) * math.prod(map(len, stage.grid.values())) > MAX_JOBS:
            raise InputError(_TOO_MANY)
        names = set()
        for variant, *values in itertools.product(variants, *stage.grid.values()):
            written = stage.fixed | variants[variant] | dict(zip(stage.grid, values, strict=True))
            options = read_options(stage.command, written)
            for joined, lineage in self._join(options):
                job = self._job(stage, variant, joined, lineage.get("task"))
                made[job] = lineage | {reference: job}
                if job.name.casefold() in names:
                    raise InputError(
                        f"Two jobs would share the folder {job.id}. Remove the repeated value, "
                        "or use variants whose names differ in their letters or digits."
                    )
                names.add(job.name.casefold())
                if len(self.jobs) > MAX_JOBS:
                    raise InputError(_TOO_MANY)

    def _join(self, options: Table) -> list[tuple[Table, _Lineage]]:
        """Puts jobs in the place of references: one at a time, or in a list all at once."""
        task = None if options.get("task") is None else task_name(options["task"])
        found: list[tuple[Table, _Lineage]] = [(options, {"task": task} if task else {})]
        # The order is not the file's, so that moving a line renames no folder.
        for key in sorted(options, key=lambda k: (isinstance(options[k], list), k != "policy", k)):
            value = options[key]
            if key not in (*_TAKES, "init") or not any(map(_is_reference, listed(value))):
                continue
            if isinstance(value, list):
                found = [(o | {key: list(self._gather(value, d))}, d) for o, d in found]
                continue
            found = [
                (chosen | {key: job}, lineage | self._made[value][job])
                for chosen, lineage in found
                for job in self._matches(value, lineage)
            ]
            if not found:
                raise _no_match(value, task)
        return found

    def _gather(self, values: list[str], lineage: _Lineage) -> Iterator[Job | str]:
        for value in values:
            if not _is_reference(value):
                yield value
            elif jobs := self._matches(value, lineage):
                yield from jobs
            else:
                raise _no_match(value, lineage.get("task"))

    def _matches(self, reference: str, lineage: _Lineage) -> list[Job]:
        made = self._made[reference]
        self._pairs += len(made)
        if self._pairs > MAX_PAIRS:
            raise InputError(
                f"Its references would compare over {MAX_PAIRS:,} pairs of jobs. Split the file."
            )
        return [job for job in made if all(made[job].get(k, v) == v for k, v in lineage.items())]

    def _job(self, stage: Stage, variant: str, options: Table, task: str | None) -> Job:
        command = stage.command
        options = dict(options)
        given = {key: options.pop(key) for key in COMMANDS[command].label_keys if key in options}
        inherited: _Words = {}
        for key in sorted(options, key=lambda key: (key != "policy", key)):
            if isinstance(options[key], Job):
                inherited |= self._words[options[key]]
        added = _words(stage, variant, options)
        for (_, key), word in list(added.items()):  # a stage that is named for its agent
            if isinstance(options.get(key), Job) and inherited.get((word, "agent")) == word:
                del added[stage.name, key]
        words = inherited | added
        parents = [value for value in options.values() if isinstance(value, Job)]
        for parent in (parent for parent in parents if parent.command == "train"):
            shared = (*ENV_OPTIONS, "seed") if command in ("train", "collect") else ENV_OPTIONS
            if command != "fit":
                options = {k: v for k, v in parent.options.items() if k in shared} | options
        if command == "train":  # these stay in a folder's name if they become axes later
            if not variant and options["agent"] not in inherited.values():
                words = {(stage.name, "agent"): options["agent"]} | words
            if not any(parent.command == "train" for parent in parents):
                words[stage.name, "seed"] = _word("seed", options.get("seed", 0))
        options.pop("task", None)
        if task and command != "fit":
            options["task"] = task
        for key in COMMANDS[command].required:
            if key not in options:
                raise InputError(f"`{key}` is missing.")
        ordered = sorted(words, key=lambda axis: axis[1] == "seed")
        name = _folder_name([*filter(None, [task]), *(words[axis] for axis in ordered)])
        job = Job(stage.name, name, command, options, self._out, task, stage.slurm)
        self.jobs[job] = given_labels(stage, variant, given)
        self._words[job] = words
        return job


def _is_reference(value: object) -> bool:
    return isinstance(value, str) and value.startswith("@")


def _no_match(reference: str, task: str | None) -> InputError:
    wanted = f"the task {task}" if task else "the other stages that are named here"
    return InputError(f"No job of {reference} goes with {wanted}. Give them a task in common.")


def _words(stage: Stage, variant: str, options: Mapping[str, Any]) -> _Words:
    """The parts of a folder's name that a stage adds. Their order is not the file's."""
    words = {(stage.name, "variants"): variant} if variant else {}
    # A renamed setting renames no folder.
    for name, key in sorted(zip(original_settings(options), options, strict=True)):
        if key in stage.grid and key != "task":
            words[stage.name, key] = _word(name, options[key])
    return words


def _word(key: str, value: Any) -> str:
    if isinstance(value, Job):
        return value.stage
    if isinstance(value, str):
        return value
    if value is None:
        return f"no-{key}"
    if isinstance(value, list) and all(isinstance(item, str | Job) for item in value):
        return ",".join(dict.fromkeys(_word(key, item) for item in value))
    return f"{key}={json.dumps(value, sort_keys=True)}"


def _folder_name(words: list[str]) -> str:
    """Joins words into a name that any shell and file system takes as it is.

    >>> _folder_name(["walker-walk", "belief, no KL", "$(rm ../x)", "seed=1"])
    'walker-walk_belief-no-KL_rm-..-x_seed=1'
    """
    plain = [re.sub(r"[^\w.+=@]+", "-", word).strip("-.") or short_hash(word, 8) for word in words]
    name = "_".join(plain) or "all"
    if len(name.encode()) > MAX_NAME_BYTES:
        start = name.encode()[: MAX_NAME_BYTES - 9].decode(errors="ignore")
        return f"{start}-{short_hash(name, 8)}"
    return name
