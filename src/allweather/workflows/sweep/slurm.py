"""Doing jobs on Slurm. They outlive the sweep, and a later one takes them up."""

import logging
import shutil
import time
from pathlib import Path
from typing import Any

from allweather.core.errors import AllweatherError, InputError
from allweather.core.imports import require
from allweather.workflows.sweep.jobs import Job
from allweather.workflows.sweep.local import Outcomes
from allweather.workflows.sweep.reuse import Reader
from allweather.workflows.sweep.sbatch import NotNowError, queue_name, read_queue, submit

log = logging.getLogger(__name__)

# Slurm is asked often after a change, and then ever less.
POLL_SECONDS = (2.0, 30.0)
# A shared file system may show a job's record only some time after it has left the queue.
SECONDS_FOR_A_RECORD = 60.0
# Slurm may take a job after sbatch has given up, so it is looked for this often before a new try.
POLLS_BEFORE_A_RETRY = 3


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
        self._unset = unset
        self._unsubmitted: list[Job] = []
        self._polls_to_wait = 0
        self._last_refusal = ""
        self._numbers: dict[Job, str] = {}
        self._adopted: set[str] = set()  # the numbers of jobs that an earlier sweep submitted
        self._left_at: dict[str, float] = {}
        self._ended: Outcomes = []
        self._queue = read_queue()

    def start(self, job: Job) -> None:
        if number := self._queue.get(queue_name(job)):
            self._adopted.add(number)
            self._follow(job, number)
        else:
            self._unsubmitted.append(job)
            self._submit()

    def wait(self) -> Outcomes:
        pause, longest = POLL_SECONDS
        while not self._ended:
            time.sleep(pause)
            pause = min(1.5 * pause, longest)
            try:
                self._queue = read_queue()
            except AllweatherError as error:
                log.warning("%s Trying again.", error)
            else:
                self._find_ended()
                self._find_taken()
                self._polls_to_wait = max(self._polls_to_wait - 1, 0)
                self._submit()
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        if numbers := " ".join(self._numbers.values()):
            log.warning("Slurm's jobs go on. To stop them: scancel %s", numbers)

    def _submit(self) -> None:
        """Submits the jobs that wait, in turn, until Slurm takes no more."""
        while self._unsubmitted and not self._polls_to_wait:
            job = self._unsubmitted[0]
            try:
                self._follow(job, submit(job, self._resources, self._unset))
            except NotNowError as refusal:
                if str(refusal) != self._last_refusal:
                    log.warning("Slurm takes no job now, so the sweep waits (%s).", refusal)
                self._last_refusal = str(refusal)
                self._polls_to_wait = POLLS_BEFORE_A_RETRY
                return
            except AllweatherError as error:
                self._ended.append((job, str(error)))
            self._unsubmitted.remove(job)

    def _follow(self, job: Job, number: str) -> None:
        self._numbers[job] = number
        job.log = job.folder / "slurm" / f"{number}_0_log.out"
        origin = ", from before" if number in self._adopted else ""
        log.info("%s is Slurm's job %s%s.", job.id, number, origin)

    def _find_taken(self) -> None:
        """Looks for the job that was tried last, which Slurm may have taken without a word."""
        if not self._unsubmitted:
            return
        job = self._unsubmitted[0]
        if number := self._queue.get(queue_name(job)):
            self._follow(self._unsubmitted.pop(0), number)
        elif (error := job.recorded_error("")) != "":
            self._ended.append((self._unsubmitted.pop(0), error))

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
            # An earlier sweep's job may have had other options, or read files since changed.
            if number in self._adopted and (error or not Reader().is_current(job)):
                job.prepare()
                self.start(job)
            else:
                self._ended.append((job, error))
