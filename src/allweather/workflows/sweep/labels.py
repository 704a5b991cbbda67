"""What tables call a job's method and its adapter: the same across tasks, test suites and seeds."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from allweather.workflows.sweep.file import Stage
from allweather.workflows.sweep.jobs import EXTENDABLE_KEYS, RUNTIME_KEYS, Job

_UNNAMED = frozenset(["task", "seed", *RUNTIME_KEYS])
# In an evaluation or a probe these are the table's other axes, or named already.
_MEASURED = frozenset(["policy", "run", "adapter", "adapter_output", "suite", *EXTENDABLE_KEYS])


@dataclass(frozen=True)
class Naming:
    """What a file says of a job's names.

    Attributes:
        method: The text that it gives for the method, if any.
        adapter: The text that it gives for the adapter, if any.
        axes: The keys of the stage's grid that have several values.
    """

    method: str
    adapter: str
    axes: frozenset[str]

    @classmethod
    def of(cls, stage: Stage, variant: str, given: Mapping[str, str]) -> "Naming":
        """A variant names the adapter in a fit or if it sets only that, and else the method."""
        keys = stage.variants[variant].keys() if variant else set()
        measures = stage.command in ("evaluate", "probe") and not keys & {"policy", "run"}
        adapts = stage.command == "fit" or (measures and keys & {"adapter", "adapter_output"})
        return cls(
            given.get("method", "" if adapts else variant),
            given.get("adapter_label", variant if adapts else ""),
            frozenset(key for key, values in stage.grid.items() if len(values) > 1),
        )


def label(namings: Mapping[Job, Naming]) -> None:
    """Sets the labels of jobs, which come after those that they need.

    A label is the file's text, or else the agent or the stage, and then the options in which jobs
    that would share it differ.
    """
    groups = defaultdict(list)
    for job, naming in namings.items():
        groups[_group(job, naming)].append(job)
    features: dict[Job, dict[str, str]] = {}
    for job in namings:
        features[job] = _features(job, namings, features)
    differing = {}
    for group, jobs in groups.items():
        keys = {key for job in jobs for key in features[job]}
        differing[group] = {k for k in keys if len({features[job].get(k) for job in jobs}) > 1}
    for job, naming in namings.items():
        group = _group(job, naming)
        command, text, _ = group
        if command in ("evaluate", "probe"):
            _label_measurement(job, naming)
            continue
        text = _with_options(text, job, differing[group] & features[job].keys())
        if command == "train":
            job.method = text
        elif command == "fit":
            job.adapter = text


def _group(job: Job, naming: Naming) -> tuple[str, str, bool]:
    given = naming.adapter if job.command == "fit" else naming.method
    return job.command, given or job.options.get("agent", job.stage), bool(given)


def _features(
    job: Job, namings: Mapping[Job, Naming], known: Mapping[Job, Mapping[str, str]]
) -> dict[str, str]:
    """The options that may go into its label, with other jobs known by theirs.

    Under a text from the file, the fixed options may differ from task to task.
    """
    is_named = _group(job, namings[job])[2]

    def describe(other: Job) -> int:
        return hash((_group(other, namings[other]), *sorted(known[other].items())))

    return {
        key: json.dumps(value, default=describe, sort_keys=True)
        for key, value in job.options.items()
        if key not in _UNNAMED
        and (not is_named or key in namings[job].axes or isinstance(value, Job))
    }


def _label_measurement(job: Job, naming: Naming) -> None:
    options = job.options
    subject = options["run" if job.command == "probe" else "policy"]
    varied = (naming.axes & options.keys()) - _UNNAMED - _MEASURED
    job.method = _with_options(naming.method or _text(subject), job, varied)
    if options.get("adapter") is not None:
        job.adapter = naming.adapter or _text(options["adapter"])
        if options.get("adapter_output") and (
            not naming.adapter or "adapter_output" in naming.axes
        ):
            job.adapter += f", {options['adapter_output']}"


def _with_options(text: str, job: Job, keys: set[str] | frozenset[str]) -> str:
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
