"""A job: its folder, the record of how it ended, and doing it."""

import contextlib
import functools
import importlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from allweather.core import files
from allweather.core.errors import AllweatherError, InputError
from allweather.core.formats import original_settings, upgrade_settings
from allweather.core.provenance import COMMAND

log = logging.getLogger(__name__)

FORMAT = 2
LABELS_FORMAT = 1
RECORD = "job.json"
LOG = "job.log"


class Command(NamedTuple):
    """A file that a stage's command leaves, the options that it needs, and its keys for labels."""

    result: str
    required: tuple[str, ...] = ()
    label_keys: tuple[str, ...] = ()


COMMANDS = {
    "train": Command("config.json", ("task",), ("method",)),
    "collect": Command("frames.h5", ("task", "policy")),
    "fit": Command("adapter.safetensors", (), ("adapter_label",)),
    "evaluate": Command("episodes.jsonl", ("task", "policy"), ("method", "adapter_label")),
    "probe": Command("probe.json", ("run",), ("method", "adapter_label")),
}
# How a job runs, which is no part of what it is.
RUNTIME_KEYS = frozenset(["device", "workers", "eager", "tensorboard", "batch", "video"])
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
        if self.command in ("collect", "probe"):  # these start again, where the others resume
            arguments["overwrite"] = True
        return arguments

    @property
    def labels(self) -> dict[str, Any]:
        """What `report` is to call its results."""
        labels = {"format": LABELS_FORMAT, "method": self.method}
        return labels if self.command == "train" else labels | {"adapter": self.adapter}

    def is_done(self) -> bool:
        """Whether its folder holds its result. The result of other options is refused."""
        record = self._record()
        if record.get("status") != "done":
            return False
        old = record["options"]
        new = self.identity
        free = EXTENDABLE_KEYS if self.command == "evaluate" else ()
        changed = [key for key in new | old if key not in free and old.get(key) != new.get(key)]
        if changed:
            key = changed[0]
            was, now = (repr(side[key]) if key in side else "not set" for side in (old, new))
            raise InputError(
                f"{self.folder} holds a finished job with other options ({key} was {was}, now "
                f"{now}). Put them back, delete that folder, or choose another --out."
            )
        return self._finished()

    def recorded_error(self, default: str) -> str | None:
        """Its error, or None if it is done, or `default` if its record tells of no end."""
        record = self._record()
        if record.get("status") == "failed":
            return record["error"]
        return None if self._finished() else default

    def prepare(self) -> None:
        """Makes its folder, and forgets an earlier failure."""
        files.make_folder(self.folder)
        if self._record().get("status") == "failed":
            (self.folder / RECORD).unlink(missing_ok=True)

    def __call__(self) -> None:
        """Runs as a process's only work. It is what submitit calls on a node."""
        if self.run(logging.StreamHandler()) is not None:
            raise SystemExit(1)

    def checkpoint(self) -> Any:
        """Has submitit queue the same call again, when Slurm stops the job."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def run(self, handler: logging.Handler) -> str | None:
        """Does the job, records how it ended, and returns its error if it failed."""
        # Another sweep may have this job, or a process that is still dying.
        with logging_to(handler), files.locked_folder(self.folder, wait=True):
            if self._finished():
                return None
            self.write_labels()
            log.info("%s", self.origin)
            error = None
            token = COMMAND.set(self.origin)
            try:
                module = workflow(self.command)
                module.run(module.resolve(**self.arguments))
            except (AllweatherError, OSError) as failure:
                error = str(failure)
                log.error("Error: %s", error)
            except Exception as failure:  # the other jobs go on
                error = f"{type(failure).__name__}: {failure}"
                log.exception("The job failed unexpectedly.")
            finally:
                COMMAND.reset(token)
            status = "done" if error is None else "failed"
            record = {"format": FORMAT, "status": status, "error": error, "options": self.identity}
            files.write_json(self.folder / RECORD, record)
            return error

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

    def _finished(self) -> bool:
        record = self._record()
        is_same = record.get("status") == "done" and record["options"] == self.identity
        return is_same and (self.folder / COMMANDS[self.command].result).exists()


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
