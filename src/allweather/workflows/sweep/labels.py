"""What tables call a job's method and its adapter: the same across tasks, test suites and seeds."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from allweather.workflows.sweep.file import Stage
from allweather.workflows.sweep.jobs import EXTENDABLE_KEYS, RUNTIME_KEYS, Job

_UNNAMED = frozenset(["task", "seed", *RUNTIME_KEYS])
# In an evaluation or a probe these are the table's other axes, or named already.
_MEASURED = frozenset(["policy", "run", "adapter", "adapter_output", "suite", *EXTENDABLE_KEYS])


def given_labels(stage: Stage, variant: str, given: Mapping[str, str]) -> tuple[str, str]:
    """Returns the file's texts for a job's method and its adapter, which may be empty.

    A variant names the adapter in a fit or if it sets only that, and else the method.
    """
    keys = stage.variants.get(variant, {}).keys()
    measures = stage.command in ("evaluate", "probe") and not keys & {"policy", "run"}
    if stage.command == "fit" or (measures and keys & {"adapter", "adapter_output"}):
        return given.get("method", ""), given.get("adapter_label", variant)
    return given.get("method", variant), given.get("adapter_label", "")


def label(texts: Mapping[Job, tuple[str, str]], stages: Mapping[str, Stage]) -> None:
    """Sets the labels of jobs, which come after those that they need, from their `given_labels`.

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
