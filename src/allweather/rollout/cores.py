"""Using every core: workers step the environments, while the networks serve several batches here.

A batch has the same episodes, and is handed over in the same order, with any number of workers.
"""

import collections
import contextlib
import dataclasses
import functools
import logging
import queue
import statistics
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

import gymnasium as gym
import numpy as np
import torch
from annotated_types import Interval

from allweather.compute.devices import make_fork_safe
from allweather.core.errors import AllweatherError
from allweather.core.forks import can_fork
from allweather.core.machine import cpu_cores, memory_limit
from allweather.envs.mujoco.gl import draws_after_fork
from allweather.envs.task import EnvConfig, Task
from allweather.rollout.check import check_elsewhere, open_episode
from allweather.rollout.policy import RandomPolicy
from allweather.rollout.runner import run_episodes
from allweather.rollout.workers import Workers

log = logging.getLogger(__name__)

T = TypeVar("T")
WorkerCount = Annotated[int, Interval(ge=0, le=64)]

MAX_WORKERS = 16  # by default
WORKER_BYTES = 2**30
# A worker passes a step on in 0.1 ms, and takes seconds to start unless it is forked.
MIN_STEP_SECONDS, MIN_SECONDS, MIN_SECONDS_IF_FORKED = 0.0004, 6.0, 1.5
_END = object()


class Cores:
    """Workers, and `lanes` threads that each run a batch. By default, neither.

    Attributes:
        turn: A batch holds it while the policy acts.
    """

    def __init__(self, workers: Workers | None = None, lanes: int = 1) -> None:
        self.workers = workers or Workers(0)
        self.lanes = lanes
        self.turn = threading.Lock()
        self._own_threads = torch.get_num_threads()
        share = min(max(cpu_cores() // (2 * lanes), 1), self._own_threads)
        self._threads = ThreadPoolExecutor(lanes, "lane", torch.set_num_threads, (share,))

    def open(
        self, task: Task, config: EnvConfig, starts: Iterable[tuple[int, int]]
    ) -> contextlib.AbstractContextManager[list[gym.Env]]:
        """Builds an environment for each seed and count of resets."""
        task = dataclasses.replace(task, checked={})
        return self.workers.open(
            [functools.partial(open_episode, task, config, *start) for start in starts]
        )

    def overlap(self, batches: Iterable[Iterator[T]]) -> Iterator[Iterator[T]]:
        """Yields the batches in order. While one is read to its end, the next ones run ahead."""
        if self.lanes == 1:
            yield from batches
            return
        ahead: collections.deque[Iterator[T]] = collections.deque()
        for batch in batches:
            items: queue.SimpleQueue[Any] = queue.SimpleQueue()
            ahead.append(_drain(items, self._threads.submit(_fill, items, batch)))
            if len(ahead) == self.lanes:
                yield ahead.popleft()
        yield from ahead

    def close(self) -> None:
        """Ends the workers, and with them any batch that still runs."""
        self.workers.close()
        if self.lanes > 1:
            self._threads.shutdown()
            torch.set_num_threads(self._own_threads)


def _fill(items: queue.SimpleQueue[Any], batch: Iterator[Any]) -> None:
    try:
        for item in batch:
            items.put(item)
    finally:
        items.put(_END)


def _drain(items: queue.SimpleQueue[Any], filling: Future[None]) -> Iterator[Any]:
    yield from iter(items.get, _END)
    filling.result()


@contextlib.contextmanager
def open_cores(
    task: Task,
    configs: Sequence[EnvConfig],
    workers: int | None,
    batch: int,
    lanes: int,
    steps: int,
) -> Iterator[Cores]:
    """Starts workers where they give the same episodes and, unless they are asked for, save time.

    Args:
        configs: The environments that will be run, the costliest last.
        workers: How many the user asked for, or None.
        batch: The episodes in a batch.
        lanes: How many batches the policy and the adapter could serve at once.
        steps: The most agent steps that the run has.
    """
    if workers is None:
        workers = _worth_starting(task, configs, batch * lanes, steps)
    cores = Cores()
    try:
        if count := min(workers, batch * lanes) if steps else 0:
            cores = _start(task, configs, count, lanes)
        yield cores
    finally:
        cores.close()


def _worth_starting(task: Task, configs: Sequence[EnvConfig], envs: int, steps: int) -> int:
    count = min(cpu_cores(), envs, MAX_WORKERS, memory_limit() // WORKER_BYTES)
    # A worker imports code anew, and so misses what a script has changed in it since.
    has_own_code = not task.is_named or any(config.suite.code for config in configs)
    if count < 2 or has_own_code or task.unseeded or steps < 1000:
        return 0
    seconds = _step_seconds(task, configs[-1])
    least = MIN_SECONDS_IF_FORKED if _suits_forks(task, configs) else MIN_SECONDS
    return int(count) if seconds > max(MIN_STEP_SECONDS, least / steps) else 0


def _step_seconds(task: Task, config: EnvConfig) -> float:
    times: list[float] = []

    def clock(_: int) -> None:
        times.append(time.perf_counter())

    with open_episode(task, config, 0) as env:
        list(run_episodes([env], [0], RandomPolicy(task.action_space), max_steps=8, on_step=clock))
    return statistics.median(np.diff(times).tolist() or [0])


def _suits_forks(task: Task, configs: Sequence[EnvConfig]) -> bool:
    """Only our own simulators in software GL are known to bear one."""
    is_ours = not (task.needs_check or task.code or any(config.suite.code for config in configs))
    return is_ours and draws_after_fork() and not torch.cuda.is_initialized() and can_fork()


def _start(task: Task, configs: Sequence[EnvConfig], count: int, lanes: int) -> Cores:
    if task.policy_cameras is not None:
        log.info("No workers are used, since the adapter runs inside `preprocess`.")
        return Cores()
    ids = {task.name: gym.registry[task.name]} if task.name in gym.registry else {}
    try:
        with contextlib.ExitStack() as closing:
            make_fork_safe()
            workers = Workers(count, ids, fork=_suits_forks(task, configs))
            cores = closing.enter_context(contextlib.closing(Cores(workers, lanes)))
            check_elsewhere(task, configs[0], cores.open)
            closing.pop_all()
    except (AllweatherError, RuntimeError) as error:
        log.info("No workers are used. %s", str(error).strip().splitlines()[-1])
        return Cores()
    log.info("The environments run in %d worker process%s.", count, "es" if count > 1 else "")
    return cores
