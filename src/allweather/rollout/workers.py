"""Environments in worker processes, which talk through their standard streams."""

import collections
import contextlib
import functools
import gc
import itertools
import os
import pickle
import subprocess
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

import cloudpickle
import gymnasium as gym

from allweather.core.errors import AllweatherError, InputError
from allweather.core.forks import Fork
from allweather.core.machine import (
    give_way,
    keep_freed_memory,
    kill_group,
    start_python,
    widen_pipe,
)
from allweather.envs.registry import SIMULATORS

_SECONDS_TO_EXIT = 3
_SECONDS_TO_OUTLIVE = 1  # in which a worker whose parent was killed may close its environments

MakeEnv = Callable[[], gym.Env]


class _Worker:
    """A process that answers requests in the order in which they were made, by any thread."""

    def __init__(self, process: Any) -> None:
        self._process = process
        widen_pipe(self._process.stdout)
        self._asking = threading.Lock()
        self._waiting: collections.deque[Future[Any]] = collections.deque()
        self._failure: Exception | None = None
        # Answers are read as they come, so that a full pipe never holds the worker up.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def ask(self, *request: Any) -> Callable[[], Any]:
        """Sends a request, and returns what waits for its answer."""
        answer: Future[Any] = Future()
        message = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        with self._asking:
            if self._failure:
                answer.set_exception(self._failure)
                return answer.result
            self._waiting.append(answer)
            with contextlib.suppress(BrokenPipeError, ValueError):  # the reader tells of its end
                self._process.stdin.write(message)
                self._process.stdin.flush()
        return answer.result

    def _read(self) -> None:
        try:
            while True:
                answer, waiting = pickle.load(self._process.stdout), self._waiting.popleft()
                if isinstance(answer, Exception):
                    waiting.set_exception(answer)
                else:
                    waiting.set_result(answer)
        except (EOFError, pickle.UnpicklingError):
            cause = f"died with status {self._process.wait()}"
        except Exception as error:  # noqa: BLE001  (a user's object may fail to load in any way)
            kill_group(self._process.pid)
            cause = f"sent what cannot be read here ({error})"
        self._process.stdout.close()
        with self._asking:
            self._failure = AllweatherError(
                f"An environment's worker process {cause}. The same command carries on from what "
                "was saved; --workers 0 runs the environments in the main process."
            )
            for waiting in self._waiting:
                waiting.set_exception(self._failure)

    def dismiss(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def join(self) -> None:
        self._reader.join(_SECONDS_TO_EXIT)
        if self._reader.is_alive():
            kill_group(self._process.pid)
            self._reader.join(_SECONDS_TO_EXIT)


class RemoteEnv(gym.Env):
    """Stands for an environment in a worker. It is built while the caller goes on."""

    def __init__(self, worker: _Worker, number: int, make_env: MakeEnv) -> None:
        self.worker, self.number = worker, number
        self._ask = functools.partial(worker.ask, number)
        self._spaces = self._ask("make", _pickled(make_env))

    def wait(self) -> Self:
        """Returns it once it is built."""
        self.observation_space, self.action_space = self._spaces()
        return self

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._ask("reset", seed)()

    def step(self, action: Any) -> Any:
        return begin_steps([self], [action])()[0]

    def close(self) -> None:
        self._ask("close", None)


def begin_steps(envs: Sequence[gym.Env], actions: Sequence[Any]) -> Callable[[], list[Any]]:
    """Starts a step in each environment, and returns what waits for the results.

    A worker gets one request for all of its environments. Those that are here step in the wait.
    """
    remote = [env for env in envs if isinstance(env, RemoteEnv)]
    if not remote:
        return lambda: [env.step(action) for env, action in zip(envs, actions, strict=True)]
    asked = collections.defaultdict[_Worker, dict[int, Any]](dict)
    for env, action in zip(remote, actions, strict=True):
        asked[env.worker][env.number] = action
    answers = {worker: worker.ask(None, "step", steps) for worker, steps in asked.items()}
    return lambda: [answers[env.worker]()[env.number] for env in remote]


class Workers:
    """Processes among which environments are dealt out. With none, those are built here.

    `ids` are the Gymnasium registrations that the processes should know. With `fork` they are
    copies of this process, and else fresh interpreters.
    """

    def __init__(
        self, count: int, ids: Mapping[str, Any] | None = None, fork: bool = False
    ) -> None:
        known = _pickled((SIMULATORS, ids or {})) if count else b""
        processes = [Fork(serve) if fork else _spawn() for _ in range(count)]  # before any thread
        self._pool = [_Worker(process) for process in processes]
        self._numbers = itertools.count()
        self._ready = [worker.ask(None, "learn", known) for worker in self._pool]

    def __len__(self) -> int:
        return len(self._pool)

    @contextlib.contextmanager
    def open(self, makers: Sequence[MakeEnv]) -> Iterator[list[gym.Env]]:
        """Builds an environment with each function."""
        with contextlib.ExitStack() as closing:
            if not self._pool:
                yield [closing.enter_context(make()) for make in makers]
                return
            for ready in self._ready:
                ready()
            envs = [
                closing.enter_context(RemoteEnv(self._pool[number % len(self)], number, make))
                for make, number in zip(makers, self._numbers, strict=False)
            ]
            yield [env.wait() for env in envs]

    def close(self) -> None:
        """Ends the processes. Whatever waits for one of them, or asks it later, gets an error."""
        for worker in self._pool:
            worker.dismiss()
        for worker in self._pool:
            worker.join()


@contextlib.contextmanager
def open_envs(make_env: MakeEnv, count: int, workers: int) -> Iterator[list[gym.Env]]:
    """Builds `count` environments, dealt out among `workers` processes, or here if that is 0."""
    with (
        contextlib.closing(Workers(min(workers, count))) as pool,
        pool.open([make_env] * count) as envs,
    ):
        yield envs


def _spawn() -> Any:
    variables = {"OMP_NUM_THREADS": "1"}
    return start_python(
        serve, variables, _SECONDS_TO_OUTLIVE, same_session=True, stdout=subprocess.PIPE
    )


def serve() -> None:
    """A worker's life. It ends when its parent closes the stream, or dies."""
    requests, replies = os.fdopen(0, "rb", closefd=False), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an environment prints must not land among the replies
    envs: dict[int, gym.Env] = {}
    give_way()  # every worker waits for the networks
    keep_freed_memory()
    gc.set_threshold(50_000)  # which takes a sixth off its imports
    with contextlib.suppress(EOFError, BrokenPipeError):
        try:
            while True:
                request = pickle.load(requests)
                try:
                    answer = _pickled(_serve_one(envs, *request), pickle.dumps)
                except AllweatherError as error:
                    answer = pickle.dumps(error)
                except Exception:  # noqa: BLE001  (it is raised in the parent)
                    trace = traceback.format_exc()
                    answer = pickle.dumps(RuntimeError(f"In a worker process:\n{trace}"))
                replies.write(answer)
                replies.flush()
        finally:
            for env in envs.values():
                env.close()


def _serve_one(envs: dict[int, gym.Env], number: int, verb: str, argument: Any) -> Any:
    match verb:
        case "learn":
            simulators, ids = pickle.loads(argument)
            SIMULATORS.update(simulators)
            gym.registry.update(ids)
        case "make":
            env = envs[number] = pickle.loads(argument)()
            return env.observation_space, env.action_space
        case "reset":
            return envs[number].reset(seed=argument)
        case "step":
            return {number: envs[number].step(action) for number, action in argument.items()}
        case "close":
            envs.pop(number).close()


def _pickled(value: Any, dumps: Callable[..., bytes] = cloudpickle.dumps) -> bytes:
    try:
        return dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"The environment, or its info, cannot pass between processes ({error}). "
            "Use --workers 0."
        ) from None
