"""The tasks of the dm_control suite."""

import functools
import logging

import numpy as np

from allweather.core.frames import Size
from allweather.envs import gl
from allweather.envs.simulator import RenderMode

# Listed here so that a name is checked without loading MuJoCo. A test compares the two.
_DOMAINS = {
    "acrobot": "swingup swingup_sparse",
    "ball_in_cup": "catch",
    "cartpole": "balance balance_sparse swingup swingup_sparse two_poles three_poles",
    "cheetah": "run",
    "dog": "stand walk trot run fetch",
    "finger": "spin turn_easy turn_hard",
    "fish": "upright swim",
    "hopper": "stand hop",
    "humanoid": "stand walk run run_pure_state",
    "humanoid_CMU": "stand walk run",
    "lqr": "lqr_2_1 lqr_6_2",
    "manipulator": "bring_ball bring_peg insert_ball insert_peg",
    "pendulum": "swingup",
    "point_mass": "easy hard",
    "quadruped": "walk run escape fetch",
    "reacher": "easy hard",
    "stacker": "stack_2 stack_4",
    "swimmer": "swimmer6 swimmer15",
    "walker": "stand walk run",
}


class DmControl:
    """A `Simulator` for one task. `reset(seed)` starts where dm_control's `random=seed` does."""

    action_repeat = 2
    max_env_steps = 1000

    def __init__(self, domain: str, task: str, size: Size | None, render: RenderMode) -> None:
        gl.backend()
        from dm_control import suite

        from allweather.envs.renderer import Renderer

        logging.getLogger("absl").addFilter(_is_news)
        # The seed here only fixes the springs of `lqr`, which are drawn when it is built.
        env = suite.load(domain, task, task_kwargs={"random": 0})
        self.physics, self._task = env.physics, env.task
        self.name = _name(domain, task)
        self.size = size or (84, 84)
        self.step_seconds: float = env.control_timestep()
        self._substeps = round(self.step_seconds / self.physics.timestep())

        bounds = env.action_spec()
        self.action_size: int = bounds.shape[0]
        limited = self.physics.model.actuator_ctrllimited.astype(bool)
        self._centre = np.where(limited, (bounds.maximum + bounds.minimum) / 2, 0.0)
        self._reach = np.where(limited, (bounds.maximum - bounds.minimum) / 2, 1.0)

        model, data = self.physics.model.ptr, self.physics.data.ptr
        camera = 2 if domain == "quadruped" else 0
        self._renderer = Renderer(model, data, camera, self.size, render == "fast", (domain, task))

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

    def draw_full(self) -> np.ndarray:
        return self._renderer.full()

    def draw_foreground(self) -> tuple[np.ndarray, np.ndarray]:
        return self._renderer.foreground()

    def close(self) -> None:
        self._renderer.close()


def _name(domain: str, task: str) -> str:
    return f"{domain}-{task}".replace("_", "-").lower()


def _is_news(record: logging.LogRecord) -> bool:
    """Drops MuJoCo's warnings about dm_control's own model files, which no user can act on."""
    return "is deprecated" not in record.getMessage()


TASKS = {
    _name(domain, task): functools.partial(DmControl, domain, task)
    for domain, tasks in _DOMAINS.items()
    for task in tasks.split()
}
