"""Doing jobs on this machine: each in a process that dies with the sweep, or in this one."""

import contextlib
import logging
import os
import pickle
import signal
import sys
import threading
import time
from typing import Any

from allweather.core.machine import cpu_cores, start_python
from allweather.workflows.sweep.jobs import LOG, Job

_POLL_SECONDS = 0.1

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
                ended.append((job, job.recorded_error(_exit_message(status))))
        return ended

    def close(self) -> None:
        for _, process in self._running.values():
            if process.poll() is None:
                _kill(process.pid)
            process.communicate()

    def _environment(self, slot: int, job: Job) -> dict[str, str]:
        if self.slots == 1:
            return {}
        import torch

        threads = max(cpu_cores() // self.slots, 1)
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        gpus = torch.cuda.device_count()
        if gpus > 1 and job.options.get("device", "auto") in ("auto", "cuda"):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = slot % gpus
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
        return variables


class InProcess:
    """Runs each job as it is started, so that what was registered from Python is known to it."""

    slots = 1

    def start(self, job: Job) -> None:
        job.log = job.folder / LOG
        with contextlib.closing(logging.FileHandler(job.log, encoding="utf-8")) as handler:
            self._ended = [(job, job.run(handler))]

    def wait(self) -> Outcomes:
        return self._ended

    def close(self) -> None:
        pass


def serve() -> None:
    """A job's process. It reads its job, and ends at once if the sweep's end of the pipe closes.

    Every command bears a kill at any moment, and so nothing is tidied up.
    """
    job = pickle.load(sys.stdin.buffer)
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        _kill(os.getpid())

    threading.Thread(target=watch, daemon=True).start()
    job()


def _kill(leader: int) -> None:
    """Ends a job's process, with those that it has started."""
    if sys.platform == "win32":
        os.kill(leader, signal.SIGTERM)
    else:
        os.killpg(leader, signal.SIGKILL)


def _exit_message(status: int) -> str:
    if status >= 0:
        return f"Its process ended with status {status}."
    hint = ", as when memory runs out" if status == -9 else ""
    return f"Its process was ended by signal {-status}{hint}."
