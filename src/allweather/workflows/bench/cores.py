"""Whole commands with their workers, beside one process that has all of PyTorch's threads."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from allweather.core.machine import cpu_cores
from allweather.envs.make import make
from allweather.rollout.workers import begin_steps, open_envs
from allweather.workflows.bench.timing import Timing
from allweather.workflows.collect import collect
from allweather.workflows.evaluate import evaluate

TASK = "walker-walk"
STEPS = 500  # in an episode
FRAMES = 5000


def timed_commands(device: str) -> dict[str, tuple[Callable[..., object], int]]:
    """Returns each command and its frames by name, after a short run that loads what they need."""
    scoring = functools.partial(evaluate, TASK, "reference", video=False, device=device)
    with tempfile.TemporaryDirectory() as folder:
        scoring(suites=["clean"], episodes=1, workers=0, out=Path(folder, "out"))
    return {
        "evaluate": (functools.partial(scoring, episodes=20), 2 * 20 * STEPS),
        "evaluate, with dmc": (functools.partial(scoring, "dmc", episodes=10), 4 * 10 * STEPS),
        "collect": (functools.partial(collect, TASK, "reference", frames=FRAMES), FRAMES),
    }


def command_timings(device: str) -> list[Iterator[Timing]]:
    """Each includes the start of the workers, the checks and the report."""
    commands = timed_commands(device)
    return [_ceiling(), *(_both_ways(name, *command) for name, command in commands.items())]


def _ceiling() -> Iterator[Timing]:
    """Virtual cores may share a real one, and then nothing gains their full count."""

    def ms(workers: int) -> float:
        with open_envs(functools.partial(make, TASK), 4 * workers, workers) as envs:
            for env in envs:
                env.reset(seed=0)
            actions, start = [envs[0].action_space.sample()] * len(envs), time.perf_counter()
            asked = [begin_steps(envs, actions) for _ in range(STEPS // 2)]
            for answer in asked:
                answer()
            return 1e3 * (time.perf_counter() - start) / len(asked) / len(envs)

    yield Timing("environments alone", ms(cpu_cores()), "one worker", ms(1), "the machine's limit")


def _both_ways(name: str, command: Callable[..., object], frames: int) -> Iterator[Timing]:
    def ms(workers: int | None) -> float:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            command(out=Path(folder, "out"), workers=workers)
            return 1e3 * (time.perf_counter() - start) / frames

    yield Timing(name, ms(None), "--workers 0", ms(0), f"{frames:,} frames")
