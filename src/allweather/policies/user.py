"""The policy around a user's code: one episode at a time, reset, seeded, and left as it was."""

import contextlib
import functools
import inspect
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from allweather.core.errors import InputError
from allweather.core.fingerprint import partial_hash, source_hash
from allweather.core.global_rngs import GlobalRngs
from allweather.core.imports import wrap_user_errors
from allweather.policies.calling import NO_OPTIONS, Caller, CallOptions, Queue, as_array
from allweather.policies.memory import generators, reachable, reseed
from allweather.policies.snapshot import Change, Snapshot
from allweather.rollout.instructions import carrying, instruction_in
from allweather.rollout.policy import Policy, PolicySpec, Rngs
from allweather.wrappers.transform import Info, stack, unstack

log = logging.getLogger(__name__)

RESETS = ("reset", "start_episode")  # the second is robomimic's
# Episodes of unlike lengths leave a queue or a counter in unlike states.
TRIAL_LENGTHS = (3, 2, 5, 1, 7, 3, 11, 2)
TRIAL_SECONDS = 1.0


@dataclass
class _Episode:
    """A user's policy during a batch of episodes. `state` is that of a `Policy` subclass."""

    rngs: GlobalRngs
    training: list[torch.nn.Module]
    state: Any = None
    queues: dict[int, Queue] = field(default_factory=lambda: defaultdict(deque))

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        for module in self.training:
            module.training = False
        try:
            with self.rngs, torch.no_grad():
                yield
        finally:
            for module in self.training:
                module.training = True


class UserPolicy(Policy):
    """Calls a user's code, checks what it returns, and reports its errors in one line."""

    reentrant = False

    def __init__(self, target: Any, name: str, options: CallOptions = NO_OPTIONS) -> None:
        self.name = name
        self._target = target
        self._caller = Caller(target, name, options)
        self._first_actions: list[float] = []
        self._reset = _reset_method(target)
        self.code = source_hash(reachable(target, into_libraries=False))
        if options != NO_OPTIONS:
            self.code = partial_hash(self.code, vars(options))
        self._leaks = False  # whether a trial has shown that even its records are memory
        self._found = Snapshot(())
        self._before_episode = Snapshot(())
        self.batched = getattr(target, "batched", False) is True
        if isinstance(target, Policy):
            self.hash, self.training_seed = target.hash, target.training_seed
        spec = getattr(target, "spec", None)
        if isinstance(spec, PolicySpec):
            self.spec = spec
        elif spec is not None:
            log.warning("The `spec` of %s is not an allweather.PolicySpec, and is ignored.", name)

    def check_spaces(self, observations: gym.Space, actions: gym.Space) -> None:
        self._caller.action_shape = actions.shape
        if isinstance(self._target, Policy):
            self._target.check_spaces(observations, actions)

    def check_episodes(self, observe: Callable[[], Sequence[Any]], unseeded: bool) -> list[str]:
        """Where one episode bears on the next, has its memory put back before each."""
        if self.batched:
            return []
        obs, held = observe(), reachable(self._target, into_libraries=False)
        own_rngs = set(map(id, generators(held)))  # `_start` looks after those
        found = Snapshot(one for one in held if id(one) not in own_rngs)
        self._found, self._leaks = Snapshot(()), False
        self._play(obs[:1])  # it may build its network on first use
        if not self._reset:
            found.restore()
        episodes, in_a_row = self._play_some(obs)
        self._found, self._leaks = found, not self._reset
        apart = self._play_backwards(episodes)
        leaks = not _same(in_a_row, apart)
        if leaks and self._reset:
            self._leaks = True
            apart = self._play_backwards(episodes)
        repeats = not leaks or _same(apart, self._play_backwards(episodes))
        self.finish(trial=True)
        self._leaks = leaks and repeats
        if repeats:
            self._first_actions = apart[0].round(2).tolist()
            return []
        if not (self._reset or unseeded):
            raise InputError(
                f"The policy {self.name} acts otherwise when it is shown the same episode again. "
                "If it keeps state, give it a `reset` method. If it samples, draw from the global "
                "generators, which are seeded, or pass --unseeded."
            )
        return [f"A seed does not fix the actions of {self.name}, so its scores do not repeat."]

    def read(self, obs: Any, infos: Sequence[Info]) -> Any:
        if isinstance(self._target, Policy):
            return self._target.read(obs, infos)
        if not any(map(instruction_in, infos)):
            return obs
        return stack([*map(self.instructed, unstack(obs), infos)])

    def instructed(self, obs: Any, info: Info) -> Any:
        return obs if isinstance(self._target, Policy) else carrying(obs, info)

    def state_hash(self) -> str:
        held = reachable(self._target, into_libraries=True)
        weights = [one for one in held if isinstance(one, torch.nn.Parameter)]
        return partial_hash(self.code, weights, self._first_actions)

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        result: Any
        with wrap_user_errors(f"The policy {self.name}"):
            episode = state or self._start(rng[0])
            with episode.acting():
                if isinstance(self._target, Policy):
                    result = self._target.step(obs, episode.state, rng)
                else:
                    members = enumerate(unstack(obs))
                    result = [self._caller(one, episode.queues[i]) for i, one in members], None
        try:
            actions, episode.state = result if isinstance(result, tuple) else ()
            batch = np.stack([as_array(action) for action in actions])
        except (TypeError, ValueError):
            batch = np.empty(0)
        if len(batch) != len(rng):
            raise InputError(
                f"The policy {self.name} did not return one array of numbers for each observation. "
                "A function or `act` returns the action alone; `step` returns (actions, state). "
                "Of Stable-Baselines3, pass the model itself."
            )
        return batch, episode

    def finish(self, trial: bool = False) -> None:
        self._put_back(keep=() if trial else (Change.ADDED, Change.COUNTED, Change.LOGGED))

    def _put_back(self, keep: Collection[Change]) -> None:
        """Its own `reset` is trusted, unless a trial has shown that it misses something."""
        self._before_episode.restore()
        self._before_episode = Snapshot(())
        if self._leaks or not self._reset:
            self._found.restore(() if self._leaks else keep)

    def _start(self, rng: np.random.Generator) -> _Episode:
        self._put_back(keep=(Change.COUNTED, Change.LOGGED))
        held = reachable(self._target, into_libraries=True)
        modules = [one for one in held if isinstance(one, torch.nn.Module)]
        buffers = [one for m in modules for one in (m._buffers, *m.buffers(recurse=False))]
        own_rngs = generators(held)
        self._before_episode = Snapshot([*own_rngs, *buffers])
        seed, *seeds = rng.spawn(1)[0].integers(2**31, size=1 + len(own_rngs)).tolist()
        for own, own_seed in zip(own_rngs, seeds, strict=True):
            reseed(own, own_seed)
        episode = _Episode(GlobalRngs(seed), [module for module in modules if module.training])
        if self._reset:
            takes_seed = "seed" in inspect.signature(self._reset).parameters
            with episode.acting():
                self._reset(seed=seed) if takes_seed else self._reset()
        return episode

    def _play_some(self, obs: Sequence[Any]) -> tuple[list[list[Any]], list[np.ndarray]]:
        """Makes up episodes and plays them, for about a second. Returns them and their actions."""
        deadline, episodes, actions = time.monotonic() + TRIAL_SECONDS, [], []
        for number, length in enumerate(TRIAL_LENGTHS):
            first = number * len(obs) // len(TRIAL_LENGTHS)
            episodes.append([obs[(first + t) % len(obs)] for t in range(length)])
            actions.append(self._play(episodes[-1]))
            if number and time.monotonic() > deadline:
                break
        return episodes, actions

    def _play_backwards(self, episodes: Sequence[Sequence[Any]]) -> list[np.ndarray]:
        return [self._play(episode) for episode in reversed(episodes)][::-1]

    def _play(self, obs: Sequence[Any]) -> np.ndarray:
        self.reset(seed=0)
        return np.concatenate([np.ravel(self.act(one)) for one in obs])


def _same(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    """Whether actions agree, as far as a GPU's rounding lets them."""
    a, b = np.concatenate(first), np.concatenate(second)
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True)


def _reset_method(target: Any) -> Callable[..., Any] | None:
    """Finds what starts an episode, also on the object behind a method or a partial."""
    if isinstance(target, Policy):
        return None  # it is told by a state of None
    methods = (getattr(target, name, None) for name in RESETS)
    if method := next(filter(callable, methods), None):
        return method
    if isinstance(target, functools.partial):
        return _reset_method(target.func)
    return _reset_method(target.__self__) if inspect.ismethod(target) else None


def wrap_callable(
    target: Any, name: str | None = None, options: CallOptions = NO_OPTIONS
) -> Policy:
    """Returns a `Policy` for a function, a class or an object. Ours pass unchanged."""
    name = name or getattr(target, "__name__", type(target).__name__)
    if isinstance(target, type):
        with wrap_user_errors(f"Creating the policy {name}"), GlobalRngs(0):
            target = target()
    if type(target).__module__.startswith("lerobot."):
        raise InputError(
            f"{name} is a LeRobot policy without its processors, so nothing would be normalised. "
            "Give its checkpoint's folder instead."
        )
    if not isinstance(target, Policy):
        return UserPolicy(target, name, options)
    options.refuse(name)
    if type(target).__module__.startswith("allweather."):
        return target
    return UserPolicy(target, name if target.name == Policy.name else target.name)
