"""What tables call a job's method and its adapter: the same across tasks, test suites and seeds."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from allweather.workflows.sweep.file import Stage
from allweather.workflows.sweep.jobs import EXTENT, MANNER, Job

_UNNAMED = frozenset(["task", "seed", *MANNER])
# In an evaluation or a probe these are the table's other axes, or named already.
_MEASURED = frozenset(["policy", "run", "adapter", "adapter_output", "suite", *EXTENT])


@dataclass(frozen=True)
class Naming:
    """What a file says of a job's names.

    Attributes:
        method: The text that it gives for the method, if any.
        adapter: Likewise, for the adapter.
        axes: The keys of the stage's grid that have several values.
    """

    method: str | None
    adapter: str | None
    axes: frozenset[str]

    @classmethod
    def of(cls, stage: Stage, variant: str | None, given: Mapping[str, str]) -> "Naming":
        """A variant names the adapter in a fit or if it sets only that, and else the method."""
        keys = stage.variants[variant].keys() if variant else set()
        measures = stage.command in ("evaluate", "probe") and not keys & {"policy", "run"}
        adapts = stage.command == "fit" or (measures and keys & {"adapter", "adapter_output"})
        return cls(
            given.get("method", None if adapts else variant),
            given.get("adapter_label", variant if adapts else None),
            frozenset(key for key, values in stage.grid.items() if len(values) > 1),
        )


def label(namings: Mapping[Job, Naming]) -> None:
    """Sets the labels of jobs, which come after those that they need.

    A label is the file's text, or else the agent or the stage, and then the options in which jobs
    that would share it differ.
    """
    groups = defaultdict(list)
    for job, naming in namings.items():
        groups[_head(job, naming)].append(job)
    traits: dict[Job, dict[str, str]] = {}
    for job in namings:
        traits[job] = _traits(job, namings, traits)
    differing = {}
    for head, jobs in groups.items():
        keys = {key for job in jobs for key in traits[job]}
        differing[head] = {k for k in keys if len({traits[job].get(k) for job in jobs}) > 1}
    for job, naming in namings.items():
        head = command, text, _ = _head(job, naming)
        if command in ("evaluate", "probe"):
            _label_measurement(job, naming)
            continue
        text = _with_options(text, job, differing[head] & traits[job].keys())
        if command == "train":
            job.method = text
        elif command == "fit":
            job.adapter = text


def _head(job: Job, naming: Naming) -> tuple[str, str, bool]:
    given = naming.adapter if job.command == "fit" else naming.method
    return job.command, given or job.options.get("agent", job.stage), bool(given)


def _traits(
    job: Job, namings: Mapping[Job, Naming], known: Mapping[Job, Mapping[str, str]]
) -> dict[str, str]:
    """The options that may go into its label, with other jobs known by theirs.

    A text from the file vouches for the fixed options, which may then differ from task to task.
    """
    vouched = _head(job, namings[job])[2]

    def describe(other: Job) -> int:
        return hash((_head(other, namings[other]), *sorted(known[other].items())))

    return {
        key: json.dumps(value, default=describe, sort_keys=True)
        for key, value in job.options.items()
        if key not in _UNNAMED
        and (not vouched or key in namings[job].axes or isinstance(value, Job))
    }


def _label_measurement(job: Job, naming: Naming) -> None:
    options = job.options
    subject = options["run" if job.command == "probe" else "policy"]
    varied = (naming.axes & options.keys()) - _UNNAMED - _MEASURED
    job.method = _with_options(naming.method or _text(subject), job, varied)
    if options.get("adapter") is not None:
        job.adapter = naming.adapter or _text(options["adapter"])
        if options.get("adapter_output") and (
            naming.adapter is None or "adapter_output" in naming.axes
        ):
            job.adapter += f", {options['adapter_output']}"


def _with_options(text: str, job: Job, keys: set[str] | frozenset[str]) -> str:
    return ", ".join([text, *(f"{key}={_text(job.options[key])}" for key in sorted(keys))])


def _text(value: Any) -> str:
    if isinstance(value, Job):
        own = value.adapter if value.command == "fit" else value.method
        # Frames are known by the policy that gathered them.
        return own or _text(value.options["policy"])
    if isinstance(value, list):
        return " ".join(dict.fromkeys(map(_text, value)))
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)
