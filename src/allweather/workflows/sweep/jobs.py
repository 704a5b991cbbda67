"""A job: its folder, its arguments, and the record of how it ended."""

import contextlib
import functools
import importlib
import inspect
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.formats import original_settings, upgrade_settings
from allweather.corruptions.suites import named_code
from allweather.envs.external.task import ENV_OPTIONS
from allweather.training.budget import larger_budgets

FORMAT = 2
LABELS_FORMAT = 1
RECORD = "job.json"
INPUTS = "job-inputs.json"
LOG = "job.log"
UNFINISHED = "sweep.unfinished"  # in a sweep's folder, from its start until all its jobs are done
# An unchecked job was done, and has been started again to see whether its inputs have changed.
_ENDED_WELL = ("done", "unchecked")


class Command(NamedTuple):
    """What a sweep knows of a stage's command.

    Attributes:
        result: A file that it leaves.
        required: The options that it needs.
        label_keys: Its keys for labels.
        resumes: Whether it checks and keeps a finished result. The others write theirs anew.
        checkpoints: Whether it holds work that is not saved, and saves it when asked.
    """

    result: str
    required: tuple[str, ...] = ()
    label_keys: tuple[str, ...] = ()
    resumes: bool = True
    checkpoints: bool = False


COMMANDS = {
    "train": Command("config.json", ("task",), ("method",), checkpoints=True),
    "collect": Command("frames.h5", ("task", "policy"), resumes=False),
    "fit": Command("adapter.safetensors", (), ("adapter_label",), checkpoints=True),
    "evaluate": Command("episodes.jsonl", ("task", "policy"), ("method", "adapter_label")),
    "probe": Command("probe.json", ("run",), ("method", "adapter_label"), resumes=False),
}
# How a job runs, which is no part of what it is.
RUNTIME_KEYS = frozenset(
    ["device", "workers", "eager", "precision", "tensorboard", "batch", "video"]
)
# What a finished evaluation can be run again with, to add episodes to its folder.
EXTENDABLE_KEYS = frozenset(["suites", "severities", "episodes", "metric"])


def workflow(command: str) -> ModuleType:
    """Imports a command's module, with its `resolve` and its `run`."""
    return importlib.import_module(f"allweather.workflows.{command}")


@dataclass(eq=False)
class Job:
    """One call of a command, with a folder of its own.

    Attributes:
        name: Its folder's, inside the stage's.
        options: The command's arguments. Another job stands for that job's result.
        out: The sweep's folder.
        task: The task that it is for, if it is for one.
        slurm: What it asks of Slurm.
        method: The row of a table that it belongs to.
        adapter: What tables call the adapter that it fits or uses.
        status: pending, done, failed, or blocked by a job that failed.
        error: Why it failed, or what blocks it.
        log: Where its output went, if it ran in this sweep.
        origin: The command that its provenance names.
        trust: Whether the user lets its SB3 files build any object.
    """

    stage: str
    name: str
    command: str
    options: dict[str, Any] = field(repr=False)
    out: Path
    task: str | None = None
    slurm: dict[str, Any] = field(default_factory=dict, repr=False)
    method: str | None = None
    adapter: str | None = None
    status: str = "pending"
    error: str | None = None
    log: Path | None = None
    origin: str = ""
    trust: bool = False

    @property
    def id(self) -> str:
        """Its stage and its name."""
        return f"{self.stage}/{self.name}"

    @property
    def folder(self) -> Path:
        """Where all that it writes goes."""
        return self.out / self.stage / self.name

    @property
    def result(self) -> Path:
        """The `out` of its command, which later jobs are given."""
        return self.folder / (COMMANDS["collect"].result if self.command == "collect" else "")

    @functools.cached_property
    def needs(self) -> list["Job"]:
        """The jobs that must be done first."""
        values = [v for value in self.options.values() for v in listed(value)]
        return list(dict.fromkeys(value for value in values if isinstance(value, Job)))

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Its options as JSON, where a job is known by its name and by its own options."""
        kept = {key: value for key, value in self.options.items() if key not in RUNTIME_KEYS}
        described = json.dumps(kept | {"command": self.command}, default=lambda job: job._reference)
        return json.loads(described)

    @functools.cached_property
    def _reference(self) -> str:
        described = json.dumps(original_settings(self.identity), sort_keys=True)
        return f"@{self.id}#{files.short_hash(described, 8)}"

    @property
    def arguments(self) -> dict[str, Any]:
        """What its command is called with."""
        written = json.loads(json.dumps(self.options, default=lambda job: str(job.result)))
        arguments = {key: tuple(v) if isinstance(v, list) else v for key, v in written.items()}
        arguments["out"] = str(self.result)
        if not COMMANDS[self.command].resumes:
            arguments["overwrite"] = True
        if self.trust and "trust" in inspect.signature(workflow(self.command).resolve).parameters:
            arguments["trust"] = True
        if self.command in ("train", "probe") and named_code(self.suites[0]):
            arguments["suite"] = self.suites[0]  # they import none that only a result names
        return arguments

    @property
    def labels(self) -> dict[str, Any]:
        """What `report` is to call its results."""
        labels = {"format": LABELS_FORMAT, "method": self.method}
        return labels if self.command == "train" else labels | {"adapter": self.adapter}

    @property
    def suites(self) -> list[str]:
        """The suites that its frames are corrupted by."""
        options = self.options
        if self.command in ("evaluate", "fit"):
            return options.get("suites", ["vdcs"])
        suite = options.get("tuples" if self.command == "collect" else "suite")
        if suite is None and isinstance(source := options.get("data") or options.get("run"), Job):
            return source.suites
        return [suite or "clean"]

    @property
    def task_options(self) -> str:
        """What `find_task` takes beside the task, as JSON, which can be a key."""
        options = {key: self.options[key] for key in ENV_OPTIONS if key in self.options}
        return json.dumps([options, self.options.get("preprocess")])

    def check_options(self) -> None:
        """Refuses a folder that holds the result of other options."""
        record = self._record()
        if record.get("status") not in _ENDED_WELL:
            return
        old = record["options"]
        new = self.identity
        free = {*EXTENDABLE_KEYS} if self.command == "evaluate" else set()
        if self.command == "train":
            free |= larger_budgets(old, new).keys() | ({"env_steps"} - old.keys())
        # What was made from a run that carries on is set aside once that has ended.
        free |= {key for key, value in self.options.items() if any(map(_carries_on, listed(value)))}
        changed = [key for key in new | old if key not in free and old.get(key) != new.get(key)]
        if changed:
            key = changed[0]
            was, now = (repr(side[key]) if key in side else "not set" for side in (old, new))
            raise InputError(
                f"{self.folder} holds a finished job with other options ({key} was {was}, now "
                f"{now}). Put them back, delete that folder, or choose another --out."
            )

    def has_result(self) -> bool:
        """Whether it once ran to its end, and its folder still holds the result."""
        has_ended = self._record().get("status") in _ENDED_WELL
        return has_ended and (self.folder / COMMANDS[self.command].result).exists()

    def is_finished(self) -> bool:
        """Whether it has a result, and that of these very options."""
        return self.has_result() and self._record()["options"] == self.identity

    def recorded_error(self, default: str) -> str | None:
        """Its error, or None if it is done, or `default` if its record tells of no end."""
        record = self._record()
        if record.get("status") == "failed":
            return record["error"]
        return None if record.get("status") == "done" and self.is_finished() else default

    def prepare(self) -> None:
        """Makes its folder, and sees to it that no earlier end passes for that of the next try."""
        files.make_folder(self.folder)
        record = self._record()
        if record.get("status") == "failed":
            (self.folder / RECORD).unlink(missing_ok=True)
        elif record.get("status") == "done":
            files.write_json(
                self.folder / RECORD, record | {"format": FORMAT, "status": "unchecked"}
            )

    def write_record(self, error: str | None) -> None:
        """Records that it is done, or else its error."""
        status = "done" if error is None else "failed"
        record = {"format": FORMAT, "status": status, "error": error, "options": self.identity}
        files.write_json(self.folder / RECORD, record)

    def write_labels(self) -> None:
        path = self.folder / "labels.json"
        if self.method and not (path.exists() and files.read_json(path) == self.labels):
            files.write_json(path, self.labels)

    def _record(self) -> dict[str, Any]:
        if not (path := self.folder / RECORD).exists():
            return {}
        record = files.read_json(path)
        files.check_format(path, record.get("format"), FORMAT)
        if "error" not in record or not isinstance(record.get("options"), dict):
            raise InputError(f"{path} is not a job's record. Delete it.")
        return record | {"options": upgrade_settings(record["options"])}


def _carries_on(value: object) -> bool:
    """Whether this is a training job that has begun and is not finished, or is made from one."""
    if not isinstance(value, Job) or value.is_finished():
        return False
    has_begun = value.command == "train" and (value.folder / COMMANDS["train"].result).exists()
    return has_begun or any(map(_carries_on, value.needs))


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Sends the library's log to one handler, and nowhere else."""
    logger = logging.getLogger("allweather")
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def listed(value: Any) -> list[Any]:
    """Returns a list as it is, and any other value in one."""
    return value if isinstance(value, list) else [value]
