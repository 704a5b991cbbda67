"""A user's environment, from a Gymnasium id or a factory, as a task."""

import contextlib
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from allweather.core.bounds import Count, check_fields
from allweather.core.errors import AllweatherError, InputError
from allweather.core.imports import wrap_user_errors
from allweather.envs.external.masks import MaskChoice, Masker, choose_masks
from allweather.envs.mujoco import gl
from allweather.envs.task import EnvConfig, Task
from allweather.media.frames import Size
from allweather.wrappers.base import render_frame, rendered_size
from allweather.wrappers.cameras import Axes, Camera, Names, Ranges, find_cameras, frame_space
from allweather.wrappers.corrupt import Corrupt
from allweather.wrappers.transform import Info, stack_size

DEFAULT_MAX_STEPS = 1000

Factory = Callable[..., Any]


@dataclass(frozen=True)
class EnvOptions:
    """How to build and read a user's environment.

    Attributes:
        env_kwargs: Arguments for a Gymnasium id or a factory; as flags, g=9.8 and so on. Also
            the options of a manipulation task, such as camera=frontview.
        max_steps: Cuts its episodes off. The default is its time limit, or else 1000.
        masks: Where its foreground masks come from: auto, info, mujoco, colour, none, or
            module:function, a function of (obs, info).
        cameras: The keys of its cameras. The default is every entry that is plainly an image.
        layout: Their axes, such as CHW or THW, where the shape does not settle them.
        value_range: Their black and white, where the space's bounds do not settle them.
    """

    env_kwargs: Mapping[str, Any] | None = None
    max_steps: Count | None = None
    masks: MaskChoice = "auto"
    cameras: Names = None
    layout: Axes = None
    value_range: Ranges = None

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.env_kwargs, Mapping | None):
            raise InputError(f"`env_kwargs` must be a dict; got {self.env_kwargs!r}.")


ENV_OPTIONS = tuple(field.name for field in dataclasses.fields(EnvOptions))


def pop_env_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes the fields of `EnvOptions` out of a command's `**settings`."""
    return {key: settings.pop(key) for key in ENV_OPTIONS if key in settings}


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
        if self.env.has_wrapper_attr("action_masks"):
            info = info | {"action_masks": self.env.get_wrapper_attr("action_masks")()}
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
