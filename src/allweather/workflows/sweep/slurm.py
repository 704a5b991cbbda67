"""Doing jobs on Slurm, through submitit. They outlive the sweep, and a later one takes them up."""

import getpass
import logging
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge

from allweather.core.bounds import Count, Natural, check_value
from allweather.core.errors import AllweatherError, InputError, check_choice
from allweather.core.files import short_hash
from allweather.core.imports import require
from allweather.workflows.sweep.jobs import Job
from allweather.workflows.sweep.local import Outcomes, logging_to

log = logging.getLogger(__name__)

MINUTES = 24 * 60
MAX_TIMEOUTS = 20
# Slurm is asked often after a change, and then ever less.
POLL_SECONDS = (2.0, 30.0)
# A shared file system may show a job's record only some time after it has left the queue.
SECONDS_FOR_A_RECORD = 60.0

_TEXTS = ("partition", "account", "qos", "constraint")
_HINTS = {
    "minutes": Annotated[int, Ge(3)],
    "cpus": Count,
    "gpus": Natural,
    "memory_gb": Count,
    **dict.fromkeys(_TEXTS, str),
    "setup": Sequence[str],
    "sbatch": dict,
}
_RESERVED = ("job-name", "output", "error", "array", "signal", "time", "no-requeue", "chdir")


def check_resources(table: dict[str, Any]) -> dict[str, Any]:
    """Returns a `slurm` table if each of its values can be a line of a job script."""
    for key, value in table.items():
        check_choice("key in slurm", key, _HINTS)
        check_value(f"slurm.{key}", value, _HINTS[key])
        if key in _TEXTS:
            _check_line(f"slurm.{key}", value)
    for key, value in table.get("sbatch", {}).items():
        if (
            not key.replace("-", "").replace("_", "").isalnum()
            or key.replace("_", "-") in _RESERVED
        ):
            raise InputError(
                f"slurm.sbatch takes sbatch's long options, without their dashes, except "
                f"{', '.join(_RESERVED)}; got {key!r}."
            )
        if value is not True and type(value) is not int:
            _check_line(f"slurm.sbatch.{key}", value)
    return table


def _check_line(name: str, value: object) -> None:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise InputError(f"{name} must be one line of text; got {value!r}.")


def check_slurm(out: Path) -> None:
    """Refuses to use Slurm where it, or submitit, is missing."""
    require("submitit", "Slurm")
    for program in ("sbatch", "squeue", "srun"):
        if not shutil.which(program):
            raise InputError(f"There is no {program} here. Use a login node, or leave out --slurm.")
    path = str(out.absolute())
    if "%" in path or "\\" in path or not path.isprintable():
        raise InputError(
            f"Slurm would misread the %, \\ or control character in {path!r}. Choose another --out."
        )


@dataclass(frozen=True)
class _Requeued:
    """What submitit calls on the node. When the job is stopped, the same call is queued again."""

    job: Job

    def __call__(self) -> None:
        with logging_to(logging.StreamHandler()):
            if not self.job():
                raise SystemExit(1)

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


@dataclass
class _Queued:
    """A job in Slurm's hands. `adopted` means that an earlier sweep put it there."""

    number: str
    adopted: bool
    left_at: float | None = None


class Slurm:
    """Keeps up to `slots` jobs in the queue. It reads their records, and never their pickles.

    The jobs do not inherit the environment variables in `unset`.
    """

    def __init__(self, slots: int, resources: Mapping[str, Any], unset: Sequence[str]) -> None:
        self.slots = slots
        self._resources = resources
        self._unset = [f"unset {shlex.quote(name)}" for name in unset]
        self._jobs: dict[Job, _Queued] = {}
        self._refused: Outcomes = []
        self._queue = _read_queue()

    def start(self, job: Job) -> None:
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        number = self._queue.get(_name(job))
        adopted = number is not None
        try:
            number = number or self._submit(job)
        except (FailedJobError, FailedSubmissionError) as error:
            self._refused.append((job, f"sbatch refused it: {error}"))
            return
        job.log = job.folder / "slurm" / f"{number}_0_log.out"
        self._jobs[job] = _Queued(number, adopted)
        log.info("%s is Slurm's job %s%s.", job.id, number, ", from before" if adopted else "")

    def wait(self) -> Outcomes:
        pause, longest = POLL_SECONDS
        while not self._refused:
            time.sleep(pause)
            pause = min(1.5 * pause, longest)
            try:
                self._queue = _read_queue()
            except AllweatherError as error:
                log.warning("%s Trying again.", error)
                continue
            if ended := self._ended():
                return ended
        ended, self._refused = self._refused, []
        return ended

    def close(self) -> None:
        if self._jobs:
            numbers = " ".join(queued.number for queued in self._jobs.values())
            log.warning("Slurm's jobs go on. To stop them: scancel %s", numbers)

    def _ended(self) -> Outcomes:
        ended = []
        present = set(self._queue.values())
        for job, queued in list(self._jobs.items()):
            if queued.number in present:
                continue
            over, error = job.outcome()
            queued.left_at = queued.left_at or time.monotonic()
            if not over and time.monotonic() - queued.left_at < SECONDS_FOR_A_RECORD:
                continue
            del self._jobs[job]
            if queued.adopted and (error or not over):  # it may have had other options
                job.prepare()
                self.start(job)
            else:
                lost = f"Slurm's job {queued.number} was cancelled, killed, or could not start."
                ended.append((job, error if over else lost))
        return ended

    def _submit(self, job: Job) -> str:
        import submitit

        resources = {**self._resources, **job.slurm}
        extra = self._resources.get("sbatch", {}) | job.slurm.get("sbatch", {})
        executor = submitit.SlurmExecutor(job.folder / "slurm", max_num_timeout=MAX_TIMEOUTS)
        executor.update_parameters(
            job_name=_name(job),
            time=resources.get("minutes", MINUTES),
            cpus_per_task=resources.get("cpus"),
            gpus_per_node=resources.get("gpus") or None,
            mem=f"{resources['memory_gb']}G" if "memory_gb" in resources else None,
            setup=[*self._unset, *resources.get("setup", [])],
            stderr_to_stdout=True,
            # Some releases of srun do not take this from the job.
            srun_args=[f"--cpus-per-task={resources['cpus']}"] if "cpus" in resources else None,
            additional_parameters={"requeue": True, **extra},
            **{key: resources.get(key) for key in _TEXTS},
        )
        return executor.submit(_Requeued(job)).job_id


def _name(job: Job) -> str:
    """The job's name in the queue, by which any sweep into the same folder knows it."""
    return f"{job.stage}-{short_hash(str(job.folder.resolve()), 8)}{short_hash(job.id, 8)}"


def _read_queue() -> dict[str, str]:
    """Maps the names of the user's jobs to their numbers. It needs no accounting database."""
    command = ["squeue", "--all", "--noheader", f"--user={getpass.getuser()}", "--format=%i %j"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise AllweatherError(f"Slurm does not answer ({' '.join(result.stderr.split())}).")
    rows = (line.strip().partition(" ") for line in result.stdout.splitlines())
    return {name: number for number, _, name in rows}
