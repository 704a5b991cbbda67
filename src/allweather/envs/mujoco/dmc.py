"""The tasks of the dm_control suite."""

import logging
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from allweather.envs.mujoco import gl
from allweather.envs.mujoco.drawn import Drawn
from allweather.envs.registry import plain_name
from allweather.envs.simulator import RenderMode
from allweather.media.frames import Size

if TYPE_CHECKING:
    from allweather.envs.mujoco.renderer import Renderer

_NO_POSITION = re.compile("vel|force|touch|imu|inertial|actuator")


class DmControl(Drawn):
    """A `Simulator` for one task. `reset(seed)` starts where dm_control's `random=seed` does."""

    action_repeat = 2
    max_env_steps = 1000
    has_success = False

    def __init__(self, domain: str, task: str, size: Size | None, render: RenderMode) -> None:
        gl.backend()
        from dm_control import suite

        logging.getLogger("absl").addFilter(_is_news)
        # The seed here only fixes the springs of `lqr`, which are drawn when it is built.
        env = suite.load(domain, task, task_kwargs={"random": 0})
        self.physics, self._task = env.physics, env.task
        self.name = plain_name(f"{domain}-{task}")
        self.size = size or (84, 84)
        self.treads_floor = domain in ("cheetah", "hopper", "walker")
        self.step_seconds: float = env.control_timestep()
        self._substeps = round(self.step_seconds / self.physics.timestep())

        bounds = env.action_spec()
        self.action_size: int = bounds.shape[0]
        limited = self.physics.model.actuator_ctrllimited.astype(bool)
        self._centre = np.where(limited, (bounds.maximum + bounds.minimum) / 2, 0.0)
        self._reach = np.where(limited, (bounds.maximum - bounds.minimum) / 2, 1.0)

        self._camera, self._fast = 2 if domain == "quadruped" else 0, render == "fast"
        self._renderer = self._new_renderer()

    def __reduce__(self) -> tuple[Any, ...]:
        # GL state cannot travel. `_blank` runs first, so a new process picks its backend in time.
        return _blank, (), vars(self) | {"_renderer": self._renderer.palette}

    def __setstate__(self, state: dict[str, Any]) -> None:
        palette = state.pop("_renderer")
        vars(self).update(state)
        self._renderer = self._new_renderer()
        if palette:
            self.repaint(palette)

    def _new_renderer(self) -> "Renderer":
        from allweather.envs.mujoco.renderer import Renderer

        model, data = self.physics.model.ptr, self.physics.data.ptr
        return Renderer(model, data, self._camera, self.size, self._fast, self.name)

    def reset(self, seed: int) -> None:
        self._task.random.seed(
            seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4)
        )
        with self.physics.reset_context():
            self._task.initialize_episode(self.physics)
        self._renderer.reload_terrain()

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        # dm_control's own step, less the observation that it builds every time.
        self._task.before_step(self._centre + self._reach * action, self.physics)
        self.physics.step(self._substeps)
        self._task.after_step(self.physics)
        reward = float(self._task.get_reward(self.physics))
        return reward, self._task.get_termination(self.physics) is not None

    def state(self) -> np.ndarray:
        parts = self._task.get_observation(self.physics).values()
        return np.concatenate([np.ravel(part) for part in parts], dtype=np.float32)

    def positions(self) -> np.ndarray:
        parts = self._task.get_observation(self.physics).items()
        return np.concatenate([np.full(np.size(v), not _NO_POSITION.search(k)) for k, v in parts])


def _blank() -> DmControl:
    gl.backend()
    return DmControl.__new__(DmControl)


def _is_news(record: logging.LogRecord) -> bool:
    """Drops MuJoCo's warnings about dm_control's own model files, which no user can act on."""
    return "is deprecated" not in record.getMessage()
