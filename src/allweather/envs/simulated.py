"""The Gymnasium environments that are built on any simulator."""

import functools
import logging
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.core.machine import seconds_per_call
from allweather.core.seeds import EpisodeSeeds
from allweather.corruptions.backgrounds import Backdrop, open_clips
from allweather.corruptions.suites import Colours, Video
from allweather.envs.mujoco.gl import describe_gl
from allweather.envs.simulator import Simulator
from allweather.envs.task import EnvConfig
from allweather.wrappers.cameras import frame_space

_warn_once = functools.cache(logging.getLogger(__name__).warning)


class StateEnv(gym.Env[np.ndarray, np.ndarray]):
    """A simulator observed through its true state. It never renders."""

    def __init__(self, simulator: Simulator, action_repeat: int) -> None:
        self.simulator = simulator
        self.action_repeat = action_repeat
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
            _warn_once("Actions outside [-1, 1] are clipped.")
        return action.clip(-1, 1)

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        return self.simulator.state(), self.simulator.facts()


class PixelEnv(StateEnv):
    """A simulator observed through its camera, one (H, W, 3) uint8 frame a step."""

    def __init__(self, simulator: Simulator, action_repeat: int, config: EnvConfig) -> None:
        super().__init__(simulator, action_repeat)
        self._config = config
        # New colours for each episode, or a video behind the agent.
        change: Any = config.suite.scene
        if isinstance(change, Video):
            change = simulator.backdrop(Backdrop(change, config.clips or open_clips(None, "test")))
        self._change: Colours | Backdrop | None = change
        self._episodes = EpisodeSeeds("scene")
        self.observation_space = frame_space(simulator.size)
        self.render_mode = "rgb_array"
        fps = 1 / (simulator.step_seconds * action_repeat)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": round(fps)}
        self.metadata["allweather"] = {"task": simulator.name, "scene": config.scene}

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

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        frame = self.render()
        info = dict(self.simulator.facts())
        if self._config.state:
            info |= {"state": self.simulator.state(), **self.simulator.distractions()}
        if self._config.masks:
            foreground, mask = self.simulator.draw_foreground()
            clean = frame
            if self._change:
                clean = self.simulator.draw_full() if self._config.scene == "full" else foreground
            info |= {"mask": mask, "clean": clean.copy(), "foreground": foreground}
        if isinstance(self._change, Colours):
            info |= {"corruption": self._change.name}
        elif self._change:
            info |= {"corruption": self._change.video.name, "clip": self._change.clip}
            info |= self._change.facts() if self._config.state else {}
        return frame, info

    def render(self) -> Any:
        simulator, change = self.simulator, self._change
        if isinstance(change, Backdrop):
            if self._config.scene == "foreground":
                return change(*simulator.draw_foreground())
            floor = {"always": True, "never": False, "trodden": simulator.treads_floor}
            return change(*simulator.draw_cutout(floor[change.video.floor]))
        if self._config.scene == "foreground":
            return simulator.draw_foreground(painted=change is not None)[0]
        return simulator.draw_full(painted=change is not None)


def describe_rendering(env: gym.Env) -> dict[str, Any]:
    """Names a simulator's renderer and measures its frames a second on `env`, which it resets."""
    if not isinstance(inner := env.unwrapped, PixelEnv):
        return {}
    inner.reset(seed=0)
    renderer = describe_gl() if inner.simulator.uses_gl else "none"
    return {"gl": renderer, "gl_fps": round(1 / seconds_per_call(inner.render, 0.02))}
