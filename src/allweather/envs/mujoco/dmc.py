"""The tasks of the dm_control suite."""

import copy
import functools
import logging
import re
from typing import Any

import numpy as np

from allweather.envs.mujoco import gl
from allweather.envs.mujoco.base import MujocoSimulator
from allweather.envs.mujoco.staging import Staging
from allweather.envs.registry import plain_name
from allweather.envs.simulator import RenderMode
from allweather.media.frames import Size

_NO_POSITION = re.compile("vel|force|touch|imu|inertial|actuator")
_GROUND = 0, 1  # mjGEOM_PLANE and mjGEOM_HFIELD


class DmControl(MujocoSimulator):
    """A `Simulator` for one task. `reset(seed)` starts where dm_control's `random=seed` does."""

    max_env_steps = 1000
    has_success = False

    def __init__(self, domain: str, task: str, size: Size | None, render: RenderMode) -> None:
        env = _load(domain, task)
        self.physics = env.physics.copy()
        self._task = copy.deepcopy(env.task)
        self.name = plain_name(f"{domain}-{task}")
        self.size = size or (84, 84)
        self.treads_floor = domain in ("cheetah", "hopper", "walker")
        self.step_seconds: float = env.control_timestep()
        self._substeps = round(self.step_seconds / self.physics.timestep())

        bounds = env.action_spec()
        self.action_size: int = bounds.shape[0]
        limited = self.physics.model.actuator_ctrllimited.astype(bool)
        self._centre = np.where(limited, (bounds.maximum + bounds.minimum) / 2, 0.0)
        self._half_range = np.where(limited, (bounds.maximum - bounds.minimum) / 2, 1.0)

        self._camera = 2 if domain == "quadruped" else 0
        self._fast = render == "fast"
        self._attach_renderer()

    def __reduce__(self) -> tuple[Any, ...]:
        # GL state cannot travel. `_blank` runs first, so a new process picks its backend in time.
        return _blank, (), vars(self) | {"_renderer": self._renderer.palette}

    def __setstate__(self, state: dict[str, Any]) -> None:
        palette = state.pop("_renderer")
        vars(self).update(state)
        self._attach_renderer()
        if palette:
            self.repaint(palette)

    def _attach_renderer(self) -> None:
        from allweather.envs.mujoco.renderer import Renderer

        model, data = self.physics.model.ptr, self.physics.data.ptr
        # The manipulator and the stacker stand before a wall, which counts as their sky.
        wall = [i for i in range(model.nmat) if model.mat(i).name == "background"]
        staging = Staging(np.isin(model.geom_type, _GROUND), np.isin(model.geom_matid, wall))
        self._renderer = Renderer(
            model, data, self._camera, self.size, self._fast, self.name, staging
        )

    def reset(self, seed: int) -> None:
        self._task.random.seed(
            seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4)
        )
        with self.physics.reset_context():
            self._task.initialize_episode(self.physics)
        self._renderer.reload_terrain()

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        # dm_control's step, less the observation that it builds every time.
        self._task.before_step(self._centre + self._half_range * action, self.physics)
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


@functools.lru_cache(4)
def _load(domain: str, task: str) -> Any:
    """Returns dm_control's environment, to be copied, which is far quicker than compiling it."""
    gl.backend()
    from dm_control import suite

    # MuJoCo warns about dm_control's model files, which no user can act on.
    logging.getLogger("absl").addFilter(lambda record: "is deprecated" not in record.getMessage())
    # The seed here only fixes the springs of `lqr`, which are drawn when it is built.
    return suite.load(domain, task, task_kwargs={"random": 0})
