"""What the simulators of robot arms share."""

import abc
import functools
import gc
from typing import Any

import numpy as np

from allweather.corruptions.scenes import Palette
from allweather.envs.mujoco.drawn import Drawn


class Arm(Drawn, abc.ABC):
    """The base of such a `Simulator`. A copy of one is built anew, and replays its episode."""

    action_repeat = 2
    treads_floor = True
    needs_baseline = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Dropped arms lie in reference cycles, at 100 MiB each, which Python seldom looks for.
        gc.collect()
        self._build = functools.partial(type(self), *arguments, **options)
        self._seed = 0
        self._actions: list[np.ndarray] = []

    @abc.abstractmethod
    def _reset(self, seed: int) -> None: ...

    @abc.abstractmethod
    def _step(self, action: np.ndarray) -> float:
        """Takes one env step, and returns the reward."""

    def reset(self, seed: int) -> None:
        self._seed, self._actions = seed, []
        self._reset(seed)

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        self._actions.append(action.copy())
        return self._step(action), False

    def __reduce__(self) -> tuple[Any, ...]:
        return self._build, (), (self._seed, self._actions, self._renderer.palette)

    def __setstate__(self, state: tuple[int, list[np.ndarray], Palette | None]) -> None:
        seed, actions, palette = state
        self.reset(seed)
        for action in actions:
            self.step(action)
        if palette:
            self.repaint(palette)
