"""Showing a policy a few stored steps again, with frames of our choice."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from allweather.data.episodes import EpisodeFile
from allweather.data.observations import load_observation
from allweather.media.frames import resize_frames
from allweather.rollout.instructions import unpacked
from allweather.rollout.policy import Policy
from allweather.wrappers.cameras import Camera, find_cameras, frame_space
from allweather.wrappers.transform import Info, Sample, stack


class Clip(NamedTuple):
    """Consecutive steps of an episode.

    Attributes:
        frames: For each camera, (T, H, W, 3) uint8.
        observations: For each step, the observation to put them in. None is a bare frame.
    """

    frames: Sequence[np.ndarray]
    observations: Sequence[Any]

    def showing(self, camera: int, frames: np.ndarray) -> "Clip":
        """The same clip, with other frames from one camera."""
        return self._replace(frames=[*self.frames[:camera], frames, *self.frames[camera + 1 :]])


class Replay:
    """A policy, and the episodes of a file. It plays each clip as an episode, with one seed.

    Args:
        env: The environment, if the policy sees it through `preprocess`. Those wrappers are then
            given the clip's observations in place of its own.
    """

    def __init__(self, policy: Policy, file: EpisodeFile, env: Any = None) -> None:
        self.policy = policy
        self._file = file
        self._env = env
        self.sees_foreground = policy.spec.scene == "foreground"
        if "layouts" in file.header:
            self.cameras = TypeAdapter(list[Camera]).validate_python(file.header["layouts"])
        else:
            height, width = policy.spec.size or file.frame_shapes[0][:2]
            self.cameras = find_cameras(frame_space((height, width)))

    def clip(self, length: int, rng: np.random.Generator) -> Clip:
        """Draws a clip. A short episode repeats its last step."""
        file, count = self._file, len(self.cameras)
        lengths = np.array(file.lengths[::count])
        episode = count * rng.choice(len(lengths), p=lengths / lengths.sum())
        first = rng.integers(max(file.lengths[episode] - length, 0) + 1)

        def read(camera: int, column: str) -> np.ndarray:
            rows = file.read_rows(episode + camera, column, slice(first, first + length))
            return rows[np.arange(length).clip(max=len(rows) - 1)]

        column = "foreground" if self.sees_foreground else "frames"
        frames = [resize_frames(read(i, column), c.layout.size) for i, c in enumerate(self.cameras)]
        if "observations" not in file.shapes:
            return Clip(frames, [None] * length)
        return Clip(frames, [load_observation(row) for row in read(0, "observations")])

    def actions(
        self, clip: Clip, watches: Sequence[AbstractContextManager[Any]] = ()
    ) -> np.ndarray:
        """Returns the (T, A) actions on a clip. Each step runs inside its own of `watches`."""
        actions, state, rngs = [], None, [np.random.default_rng(0)]
        try:
            for step, (obs, info) in enumerate(self.observations(clip)):
                seen = self.policy.read(stack([obs]), [info])
                with watches[step] if watches else contextlib.nullcontext():
                    action, state = self.policy.step(seen, state, rngs)
                actions.append(np.ravel(action))
        finally:
            self.policy.finish(trial=True)
        return np.array(actions, np.float32)

    def observations(self, clip: Clip) -> Iterator[tuple[Any, Info]]:
        """Yields what the policy is given at each step."""
        has_ended = True
        for step in range(len(clip.observations)):
            obs, info = unpacked(self._compose(clip, step))
            if self._env:
                obs, info, has_ended = self._preprocess(obs, has_ended)
            yield obs, info

    def _compose(self, clip: Clip, step: int) -> Any:
        if (obs := clip.observations[step]) is None:
            return clip.frames[0][step]
        for camera, frames in zip(self.cameras, clip.frames, strict=True):
            stacked = (step - np.arange(camera.layout.lengths[0])[::-1]).clip(min=0)
            parts = camera.layout.from_rgb(frames[stacked], camera.layout.split(camera.get(obs)))
            obs = camera.put(camera.layout.join(parts), obs)
        return obs

    def _preprocess(self, obs: Any, is_first: bool) -> tuple[Any, Info, bool]:
        """Also returns whether the environment's own episode has ended."""

        def substitute(samples: Sequence[Sample]) -> None:
            samples[0].obs = copy.deepcopy(obs)
            samples[0].frames = {camera.name: camera.read(obs) for camera in self.cameras}

        self._env.tap.attach(0, [substitute])
        if is_first:
            seen, info = self._env.reset(seed=0)
            return seen, info, False
        self._env.action_space.seed(0)
        seen, _, terminated, truncated, info = self._env.step(self._env.action_space.sample())
        return seen, info, terminated or truncated
