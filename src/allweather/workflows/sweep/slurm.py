"""Doing jobs on Slurm, through submitit. They outlive the sweep, and a later one takes them up."""

import getpass
import logging
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge

from allweather.core.bounds import Count, Natural, check_value
from allweather.core.errors import AllweatherError, InputError, check_choice
from allweather.core.files import short_hash
from allweather.core.imports import require
from allweather.workflows.sweep.jobs import Job
from allweather.workflows.sweep.local import Outcomes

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
        option = key.replace("_", "-")
        if not option.replace("-", "").isalnum() or option in _RESERVED:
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


class Slurm:
    """Keeps up to `slots` jobs in the queue. It reads their records, and never their pickles.

    The jobs do not inherit the environment variables in `unset`.
    """

    def __init__(self, out: Path, slots: int, resources: dict[str, Any], unset: list[str]) -> None:
        require("submitit", "Slurm")
        for program in ("sbatch", "squeue", "srun"):
            if not shutil.which(program):
                raise InputError(f"There is no {program} here. Use a login node, or drop --slurm.")
        path = str(out.absolute())
        if "%" in path or "\\" in path or not path.isprintable():
            raise InputError(
                f"Slurm would misread the %, \\ or control character in {path!r}. Change --out."
            )
        self.slots = slots
        self._resources = resources
        self._unset = [f"unset {shlex.quote(name)}" for name in unset]
        self._numbers: dict[Job, str] = {}
        self._adopted: set[str] = set()  # the numbers of jobs that an earlier sweep submitted
        self._left_at: dict[str, float] = {}
        self._ended: Outcomes = []
        self._queue = _read_queue()

    def start(self, job: Job) -> None:
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        if number := self._queue.get(_name(job)):
            self._adopted.add(number)
        try:
            self._numbers[job] = number = number or self._submit(job)
        except (FailedJobError, FailedSubmissionError) as error:
            self._ended.append((job, f"sbatch refused it: {error}"))
            return
        job.log = job.folder / "slurm" / f"{number}_0_log.out"
        origin = ", from before" if number in self._adopted else ""
        log.info("%s is Slurm's job %s%s.", job.id, number, origin)

    def wait(self) -> Outcomes:
        pause, longest = POLL_SECONDS
        while not self._ended:
            time.sleep(pause)
            pause = min(1.5 * pause, longest)
            try:
                self._queue = _read_queue()
            except AllweatherError as error:
                log.warning("%s Trying again.", error)
            else:
                self._find_ended()
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        if numbers := " ".join(self._numbers.values()):
            log.warning("Slurm's jobs go on. To stop them: scancel %s", numbers)

    def _find_ended(self) -> None:
        present = set(self._queue.values())
        for job, number in list(self._numbers.items()):
            if number in present:
                continue
            lost = f"Slurm's job {number} was cancelled, killed, or could not start."
            error = job.recorded_error(lost)
            left_at = self._left_at.setdefault(number, time.monotonic())
            if error == lost and time.monotonic() - left_at < SECONDS_FOR_A_RECORD:
                continue
            del self._numbers[job]
            if number in self._adopted and error:  # it may have had other options
                job.prepare()
                self.start(job)
            else:
                self._ended.append((job, error))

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
        return executor.submit(job).job_id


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
