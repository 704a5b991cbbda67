"""What the simulators that MuJoCo renders share. It does not load MuJoCo."""

import abc
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from allweather.corruptions.suites import Palette
from allweather.envs.simulator import Simulator

if TYPE_CHECKING:
    from allweather.envs.mujoco.renderer import Renderer


class MujocoSimulator(Simulator):
    """The drawing half of a `Simulator`. A subclass sets `_renderer`."""

    action_repeat = 2
    _renderer: "Renderer"

    def repaint(self, palette: Palette) -> None:
        self._renderer.repaint(palette)

    def draw_full(self, painted: bool = False) -> np.ndarray:
        return self._renderer.full(painted)

    def draw_foreground(self, painted: bool = False) -> tuple[np.ndarray, np.ndarray]:
        return self._renderer.foreground(painted)

    def draw_cutout(self, floor: bool) -> tuple[np.ndarray, np.ndarray]:
        return self._renderer.cutout(floor)

    def close(self) -> None:
        self._renderer.close()


class Arm(MujocoSimulator, abc.ABC):
    """The base of a robot arm's simulator. A copy of one is built anew, and replays its episode."""

    treads_floor = True
    needs_baseline = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._build = functools.partial(type(self), *args, **kwargs)

    @abc.abstractmethod
    def _reset(self, seed: int) -> None: ...

    @abc.abstractmethod
    def _step(self, action: np.ndarray) -> float:
        """Takes one env step, and returns the reward."""

    def reset(self, seed: int) -> None:
        self._seed = seed
        self._actions: list[np.ndarray] = []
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
