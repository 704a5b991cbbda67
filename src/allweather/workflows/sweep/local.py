"""Doing jobs on this machine: each in a process that dies with the sweep, or in this one."""

import contextlib
import errno
import logging
import os
import pickle
import sys
import time
from typing import Any

from allweather.core.files import is_full_disk
from allweather.core.machine import CORES, cpu_cores, kill_group, start_python
from allweather.workflows.sweep.attempt import attempt
from allweather.workflows.sweep.jobs import LOG, Job

_POLL_SECONDS = 0.1
_FULL_DISK = 74  # a job's exit status, as its record cannot be written

Outcomes = list[tuple[Job, str | None]]
"""Jobs that are over, each with its error or None."""


class Processes:
    """Runs up to `slots` jobs at once, which share the cores and take the GPUs in turn."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._running: dict[int, tuple[Job, Any]] = {}

    def start(self, job: Job) -> None:
        slot = min(set(range(self.slots)) - self._running.keys())
        job.log = job.folder / LOG
        with job.log.open("ab") as output:
            variables = self._environment(slot, job)
            process = start_python(serve, variables, stdout=output, stderr=output)
        self._running[slot] = job, process
        with contextlib.suppress(BrokenPipeError):  # `wait` tells of its death
            pickle.dump(job, process.stdin)
            process.stdin.flush()

    def wait(self) -> Outcomes:
        while all(process.poll() is None for _, process in self._running.values()):
            time.sleep(_POLL_SECONDS)
        ended = []
        for slot, (job, process) in list(self._running.items()):
            if (status := process.returncode) is not None:
                del self._running[slot]
                process.communicate()
                if status == _FULL_DISK:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(job.folder))
                ended.append((job, job.recorded_error(_exit_message(status))))
        return ended

    def close(self) -> None:
        for _, process in self._running.values():
            if process.poll() is None:
                kill_group(process.pid)
            process.communicate()

    def _environment(self, slot: int, job: Job) -> dict[str, str]:
        if self.slots == 1:
            return {}
        import torch

        share = str(max(cpu_cores() // self.slots, 1))
        variables = {CORES: share, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", share)}
        gpus = torch.cuda.device_count()
        if gpus > 1 and job.options.get("device", "auto") in ("auto", "cuda"):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = slot % gpus
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
        return variables


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Lets a full disk end the job, where `logging` would print a traceback and go on."""
        raise


class InProcess:
    """Runs each job as it is started, so that what was registered from Python is known to it."""

    slots = 1

    def start(self, job: Job) -> None:
        job.log = job.folder / LOG
        with contextlib.closing(
            _LogFile(job.log, encoding="utf-8", errors="backslashreplace")
        ) as handler:
            self._ended = [(job, attempt(job, handler))]

    def wait(self) -> Outcomes:
        return self._ended

    def close(self) -> None:
        pass


def serve() -> None:
    """A job's process. It is killed if the sweep ends, which every command bears at any moment."""
    job = pickle.load(sys.stdin.buffer)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        error = attempt(job, logging.StreamHandler())
    except OSError as failure:
        if not is_full_disk(failure):
            raise
        os._exit(_FULL_DISK)  # the usual way out would fail to flush the log, and lose the status
    sys.exit(0 if error is None else 1)


def _exit_message(status: int) -> str:
    if status >= 0:
        return f"Its process ended with status {status}."
    hint = ", as when memory runs out" if status == -9 else ""
    return f"Its process was ended by signal {-status}{hint}."
