"""Environments in worker processes, which talk through their standard streams."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import IO, Any

import cloudpickle
import gymnasium as gym

from allweather.core.errors import AllweatherError, InputError
from allweather.core.machine import kill_group, start_python
from allweather.envs.registry import SIMULATORS

_SECONDS_TO_EXIT = 3
_SECONDS_TO_OUTLIVE = 1  # in which a worker whose parent was killed may close its environments


class _Worker:
    """A process that answers requests in the order in which they were made."""

    def __init__(self) -> None:
        self._process = start_python(
            serve, {"OMP_NUM_THREADS": "1"}, _SECONDS_TO_OUTLIVE, stdout=subprocess.PIPE
        )

    def ask(self, *request: Any) -> Callable[[], Any]:
        """Sends a request, and returns what waits for its answer."""
        with contextlib.suppress(BrokenPipeError):  # told of when the answer is wanted
            _send(self._process.stdin, request)
        return self._answer

    def _answer(self) -> Any:
        try:
            answer = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise AllweatherError(
                f"An environment's worker process died with status {self._process.wait()}. The "
                "same command carries on from the last checkpoint; --workers 0 runs the "
                "environments in the main process."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        for stream in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(BrokenPipeError):
                stream.close()
        try:
            self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            kill_group(self._process.pid)
            self._process.wait()


class RemoteEnv(gym.Env):
    """Stands for an environment in a worker."""

    def __init__(self, worker: _Worker, number: int, spaces: tuple[gym.Space, gym.Space]) -> None:
        self._ask = functools.partial(worker.ask, number)
        self.observation_space, self.action_space = spaces

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._ask("reset", seed)()

    def step(self, action: Any) -> Any:
        return self.begin_step(action)()

    def begin_step(self, action: Any) -> Callable[[], Any]:
        """Starts a step, and returns what waits for its result. Wait in the order of starting."""
        return self._ask("step", action)


@contextlib.contextmanager
def open_envs(make_env: Callable[[], gym.Env], count: int, workers: int) -> Iterator[list[gym.Env]]:
    """Builds `count` environments, dealt out among `workers` processes, or here if that is 0."""
    with contextlib.ExitStack() as closing:
        if not workers:
            yield [closing.enter_context(make_env()) for _ in range(count)]
            return
        try:
            recipe = cloudpickle.dumps((SIMULATORS, make_env))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"The environment cannot be sent to a worker process ({error}). Use --workers 0."
            ) from None
        pool = [
            closing.enter_context(contextlib.closing(_Worker())) for _ in range(min(workers, count))
        ]
        hosts = [pool[number % len(pool)] for number in range(count)]
        for answer in [worker.ask(None, "learn", recipe) for worker in pool]:
            answer()
        made = [host.ask(number, "make", None) for number, host in enumerate(hosts)]
        yield [RemoteEnv(hosts[number], number, spaces()) for number, spaces in enumerate(made)]


def serve() -> None:
    """A worker's life. It ends when its parent closes the stream, or dies."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an environment prints must not land among the replies
    envs: dict[int, gym.Env] = {}
    with contextlib.suppress(EOFError, BrokenPipeError), contextlib.ExitStack() as closing:
        while True:
            number, verb, argument = pickle.load(sys.stdin.buffer)
            answer: Any = None
            try:
                if verb == "learn":
                    tasks, make_env = pickle.loads(argument)
                    SIMULATORS.update(tasks)
                elif verb == "make":
                    env = envs[number] = closing.enter_context(make_env())
                    answer = env.observation_space, env.action_space
                elif verb == "reset":
                    answer = envs[number].reset(seed=argument)
                else:
                    answer = envs[number].step(argument)
            except AllweatherError as error:
                answer = error
            except Exception:  # noqa: BLE001  (it is raised in the parent)
                answer = RuntimeError(f"In a worker process:\n{traceback.format_exc()}")
            _send(replies, answer)


def _send(stream: IO[bytes], message: Any) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()
