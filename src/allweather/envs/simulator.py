"""What a simulator provides, and the Gymnasium environments that are built on any simulator."""

import functools
import logging
from typing import Any, Literal, Protocol

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.core.seeds import EpisodeSeeds
from allweather.corruptions.backgrounds import Backdrop
from allweather.corruptions.scenes import Colours, Palette
from allweather.media.frames import Size

log = logging.getLogger(__name__)

Scene = Literal["full", "foreground"]
RenderMode = Literal["fast", "exact"]


class Simulator(Protocol):
    """One task of one physics engine.

    Attributes:
        name: The task's registered name.
        size: (H, W) of its frames.
        action_size: A. Actions lie in [-1, 1].
        action_repeat: The task's usual number of env steps to an agent step.
        max_env_steps: Where an episode is truncated.
        step_seconds: The simulated time of one env step.
        treads_floor: Whether the floor is part of the task, so that the grey video suites keep it.

    It may also have `uses_gl = False`; `backdrop(usual)`, to play backgrounds of its own;
    `positions()`, (D,) bool, which says what a probe should find of the state in a frame;
    `facts()`, a dict for `info`, such as of `success`; and `distractions()`, one that comes with
    the true state, of what a probe should find in the noise.
    """

    name: str
    size: Size
    action_size: int
    action_repeat: int
    max_env_steps: int
    step_seconds: float
    treads_floor: bool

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


class StateEnv(gym.Env[np.ndarray, np.ndarray]):
    """A simulator observed through its true state. It never renders."""

    def __init__(self, simulator: Simulator, action_repeat: int) -> None:
        self.simulator, self.action_repeat = simulator, action_repeat
        self.max_agent_steps = -(-simulator.max_env_steps // action_repeat)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (simulator.action_size,), np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, simulator.state().shape)
        self._env_steps: int | None = None

    @property
    def physics(self) -> Any:
        """The simulator's live physics object."""
        return self.simulator.physics  # type: ignore[attr-defined]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.simulator.reset(int(self.np_random.integers(2**32)) if seed is None else seed)
        self._env_steps = 0
        return self._observe()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._env_steps is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        action = self._checked(action)
        total = 0.0
        for _ in range(self.action_repeat):
            reward, terminated = self.simulator.step(action)
            total += reward
            self._env_steps += 1
            truncated = self._env_steps >= self.simulator.max_env_steps
            if terminated or truncated:
                break
        obs, info = self._observe()
        return obs, total, terminated, truncated, info

    def close(self) -> None:
        self.simulator.close()

    def _checked(self, action: np.ndarray) -> np.ndarray:
        action = np.asarray(action, np.float64)
        if action.shape != self.action_space.shape or not np.isfinite(action).all():
            raise InputError(
                f"This task's action is an array of shape {self.action_space.shape} with finite "
                f"values in [-1, 1]; got shape {action.shape}: {action}."
            )
        if np.abs(action).max() > 1.001:
            _warn_of_clipping()
        return action.clip(-1, 1)

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        return self.simulator.state(), self._facts()

    def _facts(self) -> dict[str, Any]:
        return self.simulator.facts() if hasattr(self.simulator, "facts") else {}


@functools.cache
def _warn_of_clipping() -> None:
    log.warning("Actions outside [-1, 1] are clipped.")


class PixelEnv(StateEnv):
    """A simulator observed through its camera, one (H, W, 3) uint8 frame a step.

    Args:
        simulator: What is observed.
        action_repeat: Env steps to an agent step.
        scene: What the camera shows.
        masks: Whether `info` has the `mask`, and the `clean` and `foreground` frames.
        state: Whether `info` has the true `state`.
        change: New colours for each episode, or a video behind the agent.
    """

    def __init__(
        self,
        simulator: Simulator,
        action_repeat: int,
        scene: Scene,
        masks: bool,
        state: bool,
        change: Colours | Backdrop | None = None,
    ) -> None:
        super().__init__(simulator, action_repeat)
        self.scene, self._masks, self._state, self._change = scene, masks, state, change
        self._episodes = EpisodeSeeds("scene")
        self.observation_space = gym.spaces.Box(0, 255, (*simulator.size, 3), np.uint8)
        self.render_mode = "rgb_array"
        fps = 1 / (simulator.step_seconds * action_repeat)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": round(fps)}
        self.metadata["allweather"] = {"task": simulator.name, "scene": scene}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        rng = self._episodes.start(seed)
        if isinstance(self._change, Colours):
            self.simulator.repaint(self._change.palette(rng))
        elif self._change:
            self._change.reset(self._episodes.number, rng)
        return super().reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if isinstance(self._change, Backdrop):
            self._change.advance()
        return super().step(action)

    def render(self) -> Any:
        return self._draw()

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        frame = self._draw()
        info = self._facts() | ({"state": self.simulator.state()} if self._state else {})
        if self._state and hasattr(self.simulator, "distractions"):
            info |= self.simulator.distractions()
        if self._masks:
            foreground, mask = self.simulator.draw_foreground()
            clean = frame
            if self._change:
                clean = self.simulator.draw_full() if self.scene == "full" else foreground
            info |= {"mask": mask, "clean": clean.copy(), "foreground": foreground}
        if isinstance(self._change, Colours):
            info |= {"corruption": self._change.name}
        elif self._change:
            info |= {"corruption": self._change.video.name, "clip": self._change.clip}
            info |= self._change.facts() if self._state else {}
        return frame, info

    def _draw(self) -> np.ndarray:
        simulator, change = self.simulator, self._change
        if isinstance(change, Backdrop):
            if self.scene == "foreground":
                return change(*simulator.draw_foreground())
            return change(*simulator.draw_cutout(change.video.keeps_floor(simulator.treads_floor)))
        if self.scene == "foreground":
            return simulator.draw_foreground(painted=change is not None)[0]
        return simulator.draw_full(painted=change is not None)
