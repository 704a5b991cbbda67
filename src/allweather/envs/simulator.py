"""What a simulator provides. `envs/toy.py` is a short example."""

import abc
from typing import Any, Literal, Protocol

import numpy as np
from torch import Tensor

from allweather.corruptions.backgrounds import Backdrop
from allweather.corruptions.suites import Palette
from allweather.media.frames import Size

Scene = Literal["full", "foreground"]
RenderMode = Literal["fast", "exact"]


class Script(abc.ABC):
    """A written teacher. It acts from the true state alone, as DAgger needs."""

    action_size: int
    feature_size: int

    @abc.abstractmethod
    def mode(self, state: Tensor) -> Tensor:
        """Maps (B, D) states to (B, A) actions."""

    @abc.abstractmethod
    def features(self, state: Tensor) -> Tensor:
        """Returns what it looks at most, on a scale of 1, for a student to predict."""


class Simulator(Protocol):
    """One task of one physics engine. Derive from this, or give a class the same members.

    Those that have a default here may be left out.

    Attributes:
        name: The task's registered name.
        size: (H, W) of its frames.
        action_size: A. Actions lie in [-1, 1].
        action_repeat: The task's usual number of env steps to an agent step.
        max_env_steps: Where an episode is truncated.
        step_seconds: The simulated time of one env step.
        treads_floor: Whether the floor is part of the task, so that the grey video suites keep it.
        uses_gl: Whether it draws with OpenGL, so that runs record the renderer.
        has_success: Whether `facts` tells of `success`. None has an episode played to find out.
        may_terminate: Whether `step` can end an episode, which agents then learn to predict.
        needs_baseline: Whether returns count from a random policy's, being far from 0 by chance.
    """

    name: str
    size: Size
    action_size: int
    action_repeat: int
    max_env_steps: int
    step_seconds: float
    treads_floor: bool
    uses_gl: bool = True
    has_success: bool | None = None
    may_terminate: bool = False
    needs_baseline: bool = False

    def reset(self, seed: int) -> None:
        """Starts the episode that `seed` names."""

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        """Takes one env step, and returns the reward and whether the task has terminated."""

    def state(self) -> np.ndarray:
        """Returns the true state, (D,) float32."""

    def repaint(self, palette: Palette) -> None:
        """Sets the colours of the draws that ask to be painted."""

    def draw_full(self, painted: bool = False) -> np.ndarray:
        """Returns the whole scene, (H, W, 3) uint8."""

    def draw_foreground(self, painted: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Returns the foreground on black, (H, W, 3) uint8, and its mask, (H, W) bool."""

    def draw_cutout(self, floor: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns a frame that is the whole scene inside a mask, and that mask.

        The mask covers the foreground and, if `floor` is true, the floor.
        """

    def close(self) -> None:
        """Frees what the simulator holds."""
        return None

    def facts(self) -> dict[str, Any]:
        """Returns entries for `info`, such as `success`."""
        return {}

    def positions(self) -> np.ndarray:
        """Returns (D,) bool: the parts of the state that a probe should find in a frame."""
        return np.ones(len(self.state()), bool)

    def distractions(self) -> dict[str, np.ndarray]:
        """Returns entries for `info` beside the state: what a probe should find in the noise."""
        return {}

    def backdrop(self, usual: Backdrop) -> Backdrop:
        """Returns what plays a video suite's backgrounds."""
        return usual

    def script(self) -> Script | None:
        """Returns a written teacher, for `--policy script` and `--teacher script`."""
        return None


class WithDefaults:
    """Lends the defaults of `Simulator` to an object that meets it without deriving from it."""

    def __init__(self, simulator: Any) -> None:
        vars(self)["_simulator"] = simulator

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._simulator, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_simulator":  # as a copy asks, before it is filled
            raise AttributeError(name)
        if name not in vars(Simulator):
            return getattr(self._simulator, name)
        default = vars(Simulator)[name]
        member = getattr(self._simulator, name, None)
        if callable(default):
            return member if callable(member) else default.__get__(self)
        return default if member is None else member
