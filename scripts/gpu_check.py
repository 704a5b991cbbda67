"""Checks the CUDA path in under ten minutes, and writes what it finds to one file.

    python scripts/gpu_check.py gpu-check.md

The `gpu` tests hold each fast path to the eager one. Without a GPU this is a rehearsal: they are
skipped, and the timings are the CPU's. It exits with 1 if a step fails or runs out of time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
ALLWEATHER = [sys.executable, "-m", "allweather"]
SECONDS = 590


def steps(folder: str) -> list[tuple[str, int, list[str]]]:
    """Each step's title, the most seconds that it may take, and its command."""
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--numprocesses", "auto"]
    frames = f"{folder}/frames.h5"
    collect = ["collect", "--task", "walker-walk", "--policy", "reference", "--frames", "500"]
    fit = ["fit", "--data", frames, "--minutes", "0.3", "--out", f"{folder}/fit"]
    return [
        ("The machine", 30, [*ALLWEATHER, "doctor"]),
        ("Fast paths against eager ones", 240, [*tests, "--maxprocesses", "8", "--tb", "short"]),
        ("The adapter", 90, [*ALLWEATHER, "bench", "--seconds", "0.1"]),
        ("Frames for a fit", 30, [*ALLWEATHER, *collect, "--out", frames]),
        ("A fit", 45, [*ALLWEATHER, *fit]),
        ("Every agent's update", SECONDS, [*ALLWEATHER, "bench", "--agents", "--seconds", "0.1"]),
    ]


def run(command: list[str], seconds: float) -> tuple[str, str]:
    """Returns how a command ended, and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            done = subprocess.run(command, cwd=ROOT, stdout=output, stderr=output, timeout=seconds)
            outcome = f"failed with status {done.returncode}" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        output.seek(0)
        return outcome, output.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    deadline = time.monotonic() + SECONDS
    parts, outcomes = ["# GPU check"], set()
    with tempfile.TemporaryDirectory() as folder:
        for title, seconds, command in steps(folder):
            started = time.monotonic()
            outcome, printed = run(command, min(seconds, deadline - started))
            heading = f"{title}: {outcome}, in {time.monotonic() - started:.0f} s"
            print(heading, flush=True)
            outcomes.add(outcome)
            parts += [f"## {heading}", f"```text\n{printed.strip()}\n```"]
            out.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    sys.exit(outcomes != {"passed"})


if __name__ == "__main__":
    main()
