"""Times commands with their workers and with none, on a Linux host whose speed drifts.

    python scripts/measure_workers.py

First come those of `allweather bench --workers`, and then command lines, from Python's start to its
exit. Each runs twice at once. The two take turns of a fraction of a second, in which the other is
stopped, so that both meet the same host.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BENCHED = ("evaluate", "evaluate, with dmc", "collect")
COMMAND_LINES = (
    "evaluate --episodes 50",
    "evaluate --episodes 10",
    "evaluate --episodes 10 --adapter dmc",
    "collect --frames 10000",
)
# By flag, the seconds of a turn. They differ so that both runs end at about the same time.
TURNS = {"": 0.4, "--workers 0": 0.6}
BENCH = """
import os, signal, sys
from allweather.workflows.bench.cores import timed_commands
name, out, flag = sys.argv[1:]
command, _ = timed_commands("cpu")[name]
signal.raise_signal(signal.SIGSTOP)
command(out=out, workers=0 if flag else None)
os._exit(0)
"""


def signal_session(leader: int, number: signal.Signals) -> None:
    for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == leader:
                os.kill(pid, number)


def start_stopped(command: str, flag: str, closing: contextlib.ExitStack) -> subprocess.Popen:
    out = Path(closing.enter_context(tempfile.TemporaryDirectory()), "out.h5")
    line = f"-m allweather {command} --task walker-walk --policy reference {flag} --out"
    words = ["-c", BENCH, command, out, flag] if command in BENCHED else [*line.split(), out]
    process = subprocess.Popen(
        [sys.executable, *words],
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # by which its workers are found
    )
    closing.callback(signal_session, process.pid, signal.SIGKILL)
    if command not in BENCHED:
        process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return process


def take_turn(process: subprocess.Popen, seconds: float) -> float:
    """Returns how long it ran."""
    ended, start = os.pidfd_open(process.pid), time.perf_counter()
    signal_session(process.pid, signal.SIGCONT)
    select.select([ended], [], [], seconds)
    signal_session(process.pid, signal.SIGSTOP)
    os.close(ended)
    if status := process.poll():
        raise subprocess.CalledProcessError(status, process.args)
    return time.perf_counter() - start


def time_both(command: str) -> list[float]:
    seconds = dict.fromkeys(TURNS, 0.0)
    with contextlib.ExitStack() as closing:
        runs = {flag: start_stopped(command, flag, closing) for flag in TURNS}
        while running := [flag for flag, process in runs.items() if process.returncode is None]:
            for flag in running:
                seconds[flag] += take_turn(runs[flag], TURNS[flag])
    return list(seconds.values())


def main() -> None:
    for command in (*BENCHED, *COMMAND_LINES):
        spread, alone = time_both(command)
        print(f"{command}: {spread:.1f} s against {alone:.1f}: {alone / spread:.2f} times")


if __name__ == "__main__":
    main()
