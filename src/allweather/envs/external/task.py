"""A user's environment, from a Gymnasium id or a factory, as a task."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from allweather.core.errors import AllweatherError, InputError
from allweather.core.imports import wrap_user_errors
from allweather.envs.external.masks import Masker, choose_masks
from allweather.envs.external.observed import Observed
from allweather.envs.external.options import EnvOptions
from allweather.envs.mujoco import gl
from allweather.envs.task import EnvConfig, Task
from allweather.media.frames import Size
from allweather.wrappers.base import rendered_size
from allweather.wrappers.cameras import Camera, find_cameras, frame_space
from allweather.wrappers.corrupt import Corrupt
from allweather.wrappers.stacks import stack_size

DEFAULT_MAX_STEPS = 1000

Factory = Callable[..., Any]


def external_task(name: str, factory: Factory | None, options: EnvOptions) -> Task:
    """Reads the facts off one instance. With no factory, `name` is a Gymnasium id."""
    build = functools.partial(_build, name, factory, options)
    with contextlib.closing(build(render=False)) as env:
        stack = stack_size(env.has_wrapper_attr, env.get_wrapper_attr)
        space, actions = env.observation_space, env.action_space
        cameras = find_cameras(space, options.cameras, options.layout, options.value_range, stack)
        limit = min(filter(None, (options.max_steps, _time_limit(env))), default=None)
        fps = env.metadata.get("render_fps") or 30
    if actions.shape is None:
        raise InputError(
            f"The actions of {name} must be arrays or numbers; its space is {actions}. "
            "Flatten them in a wrapper, and pass a factory that applies it."
        )
    size = None
    if not cameras:
        with contextlib.closing(Observed(build(render=True), name)) as env:
            size = rendered_size(env, None)
        space = frame_space(size)
        cameras = find_cameras(space)
    max_steps = int(limit or DEFAULT_MAX_STEPS)
    builder = _Builder(name, build, options, cameras, size, max_steps)
    kwargs = json.dumps(dict(options.env_kwargs or {}), default=repr, sort_keys=True)
    no_limit = (
        f"{name} declares no time limit, so episodes are cut off after {max_steps} steps. Choose "
        "another limit with --max-steps."
    )
    return Task(
        name=name,
        make=builder.make,
        has_masks=lambda config: builder.masker(config) is not None,
        observation_space=space,
        action_space=actions,
        cameras=cameras,
        max_env_steps=max_steps,
        step_seconds=1 / fps,
        resizable=size is not None,
        is_named=factory is None,
        settings={
            "env_kwargs": json.loads(kwargs),
            "max_steps": max_steps,
            "cameras": [camera.name for camera in cameras],
        },
        row_defaults={"render": None, "success": None, "baseline": False},
        warnings=() if limit else (no_limit,),
    )


@dataclass(frozen=True)
class _Builder:
    """Puts a user's environment under a suite. `size` is that of `render()`, if it is observed."""

    name: str
    build: Factory
    options: EnvOptions
    cameras: Sequence[Camera]
    size: Size | None
    max_steps: int
    maskers: dict[Size | None, Masker | None] = field(default_factory=dict)

    def make(self, config: EnvConfig) -> gym.Env:
        if not config.pixels:
            return self._observed(None)
        masker = self.masker(config) if config.masks or config.swaps_background else None
        if config.swaps_background and not masker:
            raise InputError(
                f"{config.suite.name} swaps the background, and {self.name} has no masks. "
                "Pass --masks module:function, or use a suite of operators, such as vdcs."
            )
        env = self._observed(self.size and (config.size or self.size), masker)
        try:
            return Corrupt(
                env,
                config.suite,
                cameras=[camera.name for camera in self.cameras if camera.name] or None,
                layout=self.options.layout,
                value_range=self.options.value_range,
                fixed_pixels=config.fixed_pixels,
                backgrounds=config.clips if config.swaps_background else None,
            )
        except InputError:
            env.close()
            raise

    def masker(self, config: EnvConfig) -> Masker | None:
        """The source of its masks, checked on a few frames, or None if there is none."""
        if (size := self.size and (config.size or self.size)) not in self.maskers:
            cameras = find_cameras(frame_space(size)) if size else self.cameras
            with self._observed(size) as env:
                self.maskers[size] = choose_masks(self.options.masks, env, cameras)
        return self.maskers[size]

    def _observed(self, size: Size | None, masker: Masker | None = None) -> gym.Env:
        env = Observed(self.build(render=self.size is not None), self.name, size, masker)
        return gym.wrappers.TimeLimit(env, self.max_steps)


def _build(name: str, factory: Factory | None, options: EnvOptions, render: bool) -> gym.Env:
    with contextlib.suppress(AllweatherError):  # an environment may need no OpenGL at all
        gl.backend()
    kwargs = dict(options.env_kwargs or {})
    with wrap_user_errors(f"Creating the environment {name}"):
        if render and (not factory or "render_mode" in inspect.signature(factory).parameters):
            kwargs.setdefault("render_mode", "rgb_array")
        env = factory(**kwargs) if factory else gym.make(name, **kwargs)
    if not isinstance(env, gym.Env):
        raise InputError(
            f"{name} must return one gymnasium.Env; got {type(env).__name__}. Leave out vector "
            "wrappers: a Stable-Baselines3 frame stack is restored with the policy."
        )
    return env


def _time_limit(env: gym.Env) -> int | None:
    for name in ("_max_episode_steps", "max_agent_steps"):  # TimeLimit's, and a simulator's
        if env.has_wrapper_attr(name):
            return env.get_wrapper_attr(name)
    return None
