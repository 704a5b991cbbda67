"""What `gymnasium.make` calls for an `allweather/TASK-v0` id."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from allweather.core.errors import check_choice
from allweather.envs.make import make

_RENDER_MODES = ["rgb_array"]


class Registered(gym.Wrapper):
    """Keeps the wrappers of `make` out of the spec, whose arguments already rebuild them."""

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.unwrapped.spec


def make_task(task: str, render_mode: str | None = None, **options: Any) -> gym.Env:
    """Takes the arguments of `allweather.make`. A task renders whether or not it is asked to."""
    if render_mode is not None:
        check_choice("render_mode", render_mode, _RENDER_MODES)
    return Registered(make(task, **options))


# From this Gymnasium knows to provide "human" and "rgb_array_list" with its own wrappers.
make_task.metadata = {"render_modes": _RENDER_MODES}  # type: ignore[attr-defined]
