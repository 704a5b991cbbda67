"""The wrappers at a user's camera: `Observed` below the corruption, and `Tap` above it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym

from allweather.core.global_rngs import GlobalRngs
from allweather.core.imports import wrap_user_errors
from allweather.envs.external.masks import Masker
from allweather.media.frames import Size
from allweather.wrappers.api import check_reset, check_step
from allweather.wrappers.atari import show_screen
from allweather.wrappers.base import render_frame
from allweather.wrappers.cameras import frame_space
from allweather.wrappers.transform import FrameTransform, Info, Sample, Transform

_CAMERA_INFO = ("corruption", "severity", "clip", "mask")


class Observed(gym.Wrapper):
    """Runs a user's environment on global generators of its own, and words its errors in one line.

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
        self._rngs = GlobalRngs(0)
        if size:
            self.observation_space = frame_space(size)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if seed is not None:
            self._rngs = GlobalRngs(seed)
        with self._user_code():
            result = self.env.reset(seed=seed, options=options)
        return self._observe(*check_reset(result, self._name))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        with self._user_code():
            result = self.env.step(action)
        obs, reward, terminated, truncated, info = check_step(result, self._name)
        obs, info = self._observe(obs, info)
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        with self._user_code():
            return self.env.render()

    def close(self) -> None:
        with self._user_code():
            self.env.close()

    def _observe(self, obs: Any, info: Info) -> tuple[Any, Info]:
        if self._size:
            obs = render_frame(self, self._size)
        return obs, (info | {"mask": self._masks(obs, info)}) if self._masks else info

    @contextlib.contextmanager
    def _user_code(self) -> Iterator[None]:
        with wrap_user_errors(f"The environment {self._name}"), self._rngs:
            yield


class Tap(gym.Wrapper):
    """Where the runner's transforms meet the frames, when a user's wrappers come after them.

    Attributes:
        agent_step: The step that the next frames belong to. Transforms find it in `added`.
        frames: How many have passed.
        latest: What is known of the last one: entries for `info`, and itself as `camera_obs`.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.agent_step = 0
        self.frames = 0
        self.latest: Info = {}
        self.attach(0, ())

    def attach(self, member: int, transforms: Sequence[Transform]) -> None:
        """Passes each observation from now on through the transforms, as that member's."""
        self._member = member
        self._transforms = transforms

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        return self._observe(*self.env.reset(seed=seed, options=options), is_first=True)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, info = self._observe(obs, info)
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        picture = self.env.render()
        for transform in self._transforms:
            if isinstance(transform, FrameTransform):
                picture = transform.as_seen(self._member, picture)
        return picture

    def _observe(self, obs: Any, info: Info, is_first: bool = False) -> tuple[Any, Info]:
        sample = Sample(self._member, obs, info, is_first, added={"step": self.agent_step})
        for transform in self._transforms:
            transform([sample])
        del sample.added["step"]
        for frames in sample.frames.values():
            show_screen(self.env, frames[-1])
        self.frames += 1
        self.latest = {key: info[key] for key in _CAMERA_INFO if key in info} | sample.added
        self.latest["camera_obs"] = sample.obs
        return sample.obs, info | sample.added
