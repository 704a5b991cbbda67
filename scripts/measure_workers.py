"""Times the commands of `allweather bench --workers` on a Linux host whose speed drifts.

    python scripts/measure_workers.py

A command runs twice at once, with its workers and with none. The two take turns of a fraction of a
second, in which the other is stopped, so that both meet the same host.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from allweather.core.machine import keep_freed_memory
from allweather.workflows.bench.cores import timed_commands

# By `workers`, the seconds of a turn. They differ so that both runs end at about the same time.
TURNS = {None: 0.4, 0: 0.6}


def run(name: str, workers: int | None, parent: Connection) -> None:
    os.setsid()  # by which its workers are found
    keep_freed_memory()
    command, frames = timed_commands("cpu")[name]
    parent.send(frames)
    parent.recv()
    with tempfile.TemporaryDirectory() as folder:
        command(out=Path(folder, "out"), workers=workers)
    parent.send("done")


def signal_session(leader: int, number: signal.Signals) -> None:
    for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == leader:
                os.kill(pid, number)


def ms_a_frame(name: str) -> dict[int | None, float]:
    context, running = multiprocessing.get_context("spawn"), {}
    seconds = dict.fromkeys(TURNS, 0.0)
    with contextlib.ExitStack() as closing:
        for workers in TURNS:
            ours, its = context.Pipe()
            process = context.Process(target=run, args=(name, workers, its))
            process.start()
            its.close()
            closing.callback(signal_session, process.pid, signal.SIGKILL)
            frames = ours.recv()
            signal_session(process.pid, signal.SIGSTOP)
            ours.send("go")
            running[workers] = process.pid, ours
        while running:
            for workers, (pid, pipe) in list(running.items()):
                start = time.perf_counter()
                signal_session(pid, signal.SIGCONT)
                if pipe.poll(TURNS[workers]):
                    pipe.recv()
                    del running[workers]
                else:
                    signal_session(pid, signal.SIGSTOP)
                seconds[workers] += time.perf_counter() - start
    return {workers: 1e3 * spent / frames for workers, spent in seconds.items()}


def main() -> None:
    for name in timed_commands("cpu"):
        ms = ms_a_frame(name)
        print(f"{name}: {ms[None]:.2f} ms against {ms[0]:.2f}: {ms[0] / ms[None]:.2f} times")


if __name__ == "__main__":
    main()
