"""From stages to named jobs: each combination of a stage's options, with the jobs it refers to."""

import graphlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from allweather.core.errors import InputError, check_choice
from allweather.core.files import short_hash
from allweather.core.formats import original_settings
from allweather.envs.external.task import ENV_OPTIONS
from allweather.envs.make import task_name
from allweather.workflows.sweep.file import Stage, Table, located, read_options
from allweather.workflows.sweep.jobs import COMMANDS, EXTENDABLE_KEYS, RUNTIME_KEYS, Job, listed

MAX_JOBS = 10_000
MAX_PAIRS = 200 * MAX_JOBS
MAX_NAME_BYTES = 160
# The command whose result an option takes. `init` takes that of its job's command.
_TAKES = {
    **dict.fromkeys(("policy", "run", "teacher", "base"), "train"),
    **dict.fromkeys(("adapter", "eval_adapter", "specialist", "guide"), "fit"),
    "data": "collect",
}
_UNNAMED = frozenset(["task", "seed", *RUNTIME_KEYS])
# In an evaluation or a probe these are the table's other axes, or named already.
_MEASURED = frozenset(["policy", "run", "adapter", "adapter_output", "suite", *EXTENDABLE_KEYS])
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
    _label(grid.jobs, stages)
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
            if key == "init" and task and len(self._made[value]) == 1:  # even of another task
                (job,) = self._made[value]
                if job.task != task:
                    found = [(chosen | {key: job}, lineage) for chosen, lineage in found]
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
        shared = (*ENV_OPTIONS, "seed") if command in ("train", "collect") else ENV_OPTIONS
        for parent in parents:
            if parent.command == "train" and command != "fit":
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
        self.jobs[job] = _given_labels(stage, variant, given)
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


def _given_labels(stage: Stage, variant: str, given: Mapping[str, str]) -> tuple[str, str]:
    """Returns the file's texts for a job's method and its adapter, which may be empty.

    A variant names the adapter in a fit or if it sets only that, and else the method.
    """
    keys = stage.variants.get(variant, {}).keys()
    measures = stage.command in ("evaluate", "probe") and not keys & {"policy", "run"}
    if stage.command == "fit" or (measures and keys & {"adapter", "adapter_output"}):
        return given.get("method", ""), given.get("adapter_label", variant)
    return given.get("method", variant), given.get("adapter_label", "")


def _label(texts: Mapping[Job, tuple[str, str]], stages: Mapping[str, Stage]) -> None:
    """Sets the labels of jobs, which are the same across tasks, test suites and seeds.

    A label is the file's text, or else the agent or the stage, and then the options in which jobs
    that would share it differ. Under the file's text, fixed options may differ from task to task.
    """
    axes = {s.name: {key for key in s.grid if len(s.grid[key]) > 1} for s in stages.values()}
    groups: dict[Job, tuple[str, str, bool]] = {}
    features: dict[Job, list[tuple[str, str]]] = {}

    def describe(need: Job) -> int:
        return hash((groups[need], *sorted(features[need])))

    for job, (method, adapter) in texts.items():
        given = adapter if job.command == "fit" else method
        groups[job] = job.command, given or job.options.get("agent", job.stage), bool(given)
        features[job] = [
            (key, json.dumps(value, default=describe, sort_keys=True))
            for key, value in job.options.items()
            if key not in _UNNAMED
            and (not given or key in axes[job.stage] or isinstance(value, Job))
        ]
    sizes = Counter(groups.values())
    sharing = Counter((groups[job], feature) for job in texts for feature in features[job])
    for job, group in groups.items():
        differing = {k for k, v in features[job] if sharing[group, (k, v)] < sizes[group]}
        if job.command == "train":
            job.method = _with_options(group[1], job, differing)
        elif job.command == "fit":
            job.adapter = _with_options(group[1], job, differing)
        elif job.command != "collect":
            _label_measurement(job, *texts[job], axes[job.stage])


def _label_measurement(job: Job, method: str, adapter: str, axes: set[str]) -> None:
    options = job.options
    subject = options["run" if job.command == "probe" else "policy"]
    varied = (axes & options.keys()) - _UNNAMED - _MEASURED
    job.method = _with_options(method or _text(subject), job, varied)
    if options.get("adapter") is not None:
        job.adapter = adapter or _text(options["adapter"])
        if options.get("adapter_output") and (not adapter or "adapter_output" in axes):
            job.adapter += f", {options['adapter_output']}"


def _with_options(text: str, job: Job, keys: set[str]) -> str:
    return ", ".join([text, *(f"{key}={_text(job.options[key])}" for key in sorted(keys))])


def _text(value: Any) -> str:
    if isinstance(value, Job):
        name = value.adapter if value.command == "fit" else value.method
        # Frames are known by the policy that gathered them.
        return name or _text(value.options["policy"])
    if isinstance(value, list):
        return " ".join(dict.fromkeys(map(_text, value)))
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)
