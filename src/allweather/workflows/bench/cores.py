"""Whole commands with their workers, beside one process that has all of PyTorch's threads."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from allweather.workflows.bench.timing import Timing
from allweather.workflows.collect import collect
from allweather.workflows.evaluate import evaluate

TASK = "walker-walk"
STEPS = 500  # in an episode
FRAMES = 10_000


def command_timings(device: str) -> list[Iterator[Timing]]:
    """Each includes the start of the workers, the checks and the report."""
    scoring = functools.partial(evaluate, TASK, "reference", video=False, device=device)
    commands: dict[str, tuple[Callable[..., object], int]] = {
        "evaluate": (functools.partial(scoring, episodes=20), 2 * 20 * STEPS),
        "evaluate, with dmc": (functools.partial(scoring, "dmc", episodes=10), 4 * 10 * STEPS),
        "collect": (functools.partial(collect, TASK, "reference", frames=FRAMES), FRAMES),
    }
    return [_both_ways(name, *command) for name, command in commands.items()]


def _both_ways(name: str, command: Callable[..., object], frames: int) -> Iterator[Timing]:
    def ms(workers: int | None) -> float:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            command(out=Path(folder, "out"), workers=workers)
            return 1e3 * (time.perf_counter() - start) / frames

    yield Timing(name, ms(None), "--workers 0", ms(0), f"{frames:,} frames")
