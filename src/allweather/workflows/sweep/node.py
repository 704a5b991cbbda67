"""A job on one of Slurm's nodes, which saves its work and is queued again if it is pre-empted."""

import logging
import os
import signal
import subprocess
from dataclasses import dataclass
from typing import Any

from allweather.core import interrupts
from allweather.workflows.sweep.attempt import attempt
from allweather.workflows.sweep.jobs import COMMANDS, Job

log = logging.getLogger(__name__)

ON_A_DEVICE = ("train", "fit", "evaluate")


@dataclass(frozen=True)
class Submission:
    """What submitit calls. It requeues at the signal before a time limit, but ignores SIGTERM.

    A job that `has_gpu` fails where that does not work, rather than spend its time on a CPU.
    """

    job: Job
    has_gpu: bool = False

    def __call__(self) -> None:
        options = self.job.options
        if (
            self.has_gpu
            and self.job.command in ON_A_DEVICE
            and options.get("device", "auto") == "auto"
        ):
            options["device"] = "cuda"
        signal.signal(signal.SIGTERM, self._on_terminate)
        try:
            error = attempt(self.job, logging.StreamHandler())
        except KeyboardInterrupt:
            raise SystemExit(interrupts.STATUS) from None
        if error is not None:
            raise SystemExit(1)

    def checkpoint(self) -> Any:
        """Has submitit queue the same call again."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _on_terminate(self, *_: object) -> None:
        """Requeues first, as Slurm's SIGKILL may come before the work is saved."""
        # More will come, and must spare squeue and scontrol too, which inherit this.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        number = os.environ["SLURM_JOB_ID"]
        if _is_wanted(number):
            log.warning("Job %s is preempted, and goes back to the queue.", number)
            subprocess.run(["scontrol", "requeue", number])  # Slurm may have done so itself
        if not COMMANDS[self.job.command].checkpoints:
            raise KeyboardInterrupt
        interrupts.SAVE_AND_STOP.set()


def _is_wanted(number: str) -> bool:
    """Whether a job that got SIGTERM is pre-empted or still runs, and so was not cancelled."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={number}"]
    result = subprocess.run(
        [*command, "--Format=State:30,PreemptTime:30"], capture_output=True, text=True
    )
    words = result.stdout.split()
    is_ending = bool({"COMPLETING", "CANCELLED", "TIMEOUT"} & set(words))
    is_preempted = any(word[0].isdigit() for word in words)
    return result.returncode == 0 and (is_preempted or not is_ending)
