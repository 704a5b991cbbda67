"""The wrapper between a user's environment and everything else."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.core.imports import wrap_user_errors
from allweather.envs.external.masks import Masker
from allweather.media.frames import Size
from allweather.wrappers.base import render_frame
from allweather.wrappers.cameras import frame_space
from allweather.wrappers.transform import Info


class Observed(gym.Wrapper):
    """Checks the actions of a user's environment, and reports its errors in one line.

    Args:
        name: What errors call it.
        size: Makes `render()`, scaled to this (H, W), the observation.
        masker: Puts a mask for each camera in `info["mask"]`.
    """

    def __init__(
        self, env: gym.Env, name: str, size: Size | None = None, masker: Masker | None = None
    ) -> None:
        super().__init__(env)
        self._name = name
        self._size = size
        self._masks = masker(env) if masker else None
        if size:
            self.observation_space = frame_space(size)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        with self._user_code():
            obs, info = self.env.reset(seed=seed, options=options)
        return self._observe(obs, info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        action = self._checked(action)
        with self._user_code():
            obs, reward, terminated, truncated, info = self.env.step(action)
            reward = float(np.asarray(reward).item())
        if not np.isfinite(reward):
            raise InputError(f"{self._name} gave a reward of {reward}, which cannot be scored.")
        obs, info = self._observe(obs, info)
        return obs, reward, bool(terminated), truncated, info

    def render(self) -> Any:
        with self._user_code():
            return self.env.render()

    def close(self) -> None:
        with self._user_code():
            # Left to the garbage collector, it would free its buffers in another one's context.
            if (viewer := self._viewer()) and hasattr(viewer, "con"):
                viewer.con.free()
            self.env.close()

    def _observe(self, obs: Any, info: Info) -> tuple[Any, Info]:
        if self._size:
            obs = render_frame(self, self._size)
        return obs, (info | {"mask": self._masks(obs, info)}) if self._masks else info

    def _viewer(self) -> Any:
        """Gymnasium's MuJoCo viewer, while it is open."""
        viewer = getattr(getattr(self.unwrapped, "mujoco_renderer", None), "viewer", None)
        return viewer if getattr(getattr(viewer, "opengl_context", None), "_context", 0) else None

    def _user_code(self) -> Any:
        # That viewer draws in whichever context is current, which may be another environment's.
        if viewer := self._viewer():
            viewer.make_context_current()
        return wrap_user_errors(f"The environment {self._name}")

    def _checked(self, action: Any) -> Any:
        space, array = self.action_space, np.asarray(action)
        if array.size == 1 and np.prod(space.shape or ()) == 1:
            array = array.reshape(space.shape or ())
        if array.shape == space.shape and np.isfinite(array).all():
            if isinstance(space, gym.spaces.Box):
                return array.clip(space.low, space.high).astype(space.dtype)
            whole = array.astype(space.dtype)
            if (whole == array).all() and space.contains(whole):
                return whole if whole.ndim else int(whole)
        raise InputError(
            f"The actions of {self._name} are {space}; the policy gave {array} of shape "
            f"{array.shape}. Use a policy that was made for this environment."
        )
