"""A user's own environment: a Gymnasium id or a factory, in place of a registered task."""

import contextlib
import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from allweather.core.errors import AllweatherError, InputError, check_choice, check_int
from allweather.core.usercode import import_object, wrap_user_errors
from allweather.corruptions.backgrounds import Clips
from allweather.corruptions.scenes import Video
from allweather.corruptions.suites import Suite, get_suite
from allweather.envs.external.masks import Masker, choose_masks
from allweather.envs.external.observed import Observed
from allweather.envs.external.options import ENV_OPTIONS, EnvOptions
from allweather.envs.mujoco import gl
from allweather.envs.options import OPTIONS, base_name
from allweather.envs.tasks import task_name
from allweather.media.frames import Size, check_size
from allweather.wrappers.base import rendered_size
from allweather.wrappers.cameras import Camera, find_cameras
from allweather.wrappers.corrupt import Corrupt
from allweather.wrappers.stacks import stack_size

DEFAULT_MAX_STEPS = 1000


class Survey(NamedTuple):
    """What one instance shows of an environment.

    Attributes:
        observation_space: What a policy is given.
        action_space: What it gives.
        cameras: The images in that observation.
        rendered: Whether `render()` stands in for an observation that holds no image.
        limit: The steps after which an episode is cut off, if the user or the environment says.
        fps: The rate to play its frames at.
    """

    observation_space: gym.Space
    action_space: gym.Space
    cameras: list[Camera]
    rendered: bool
    limit: int | None
    fps: float


@dataclass(frozen=True)
class OwnTask:
    """Builds a user's environment. Nothing is built until something is asked of it.

    Attributes:
        name: What results call it.
        factory: What builds it, or None if `name` is a Gymnasium id.
        options: The user's settings.
        size: (H, W) to scale `render()` to, where that is the observation.
    """

    name: str
    factory: Callable[..., Any] | None
    options: EnvOptions
    size: Size | None = None

    @functools.cached_property
    def survey(self) -> Survey:
        """Its spaces, cameras and time limit."""
        options = self.options
        with contextlib.closing(self._build(render=False)) as env:
            stack = stack_size(env.has_wrapper_attr, env.get_wrapper_attr)
            space, actions = env.observation_space, env.action_space
            cameras = find_cameras(
                space, options.cameras, options.layout, options.value_range, stack
            )
            limit = min(filter(None, (options.max_steps, _time_limit(env))), default=None)
            fps = env.metadata.get("render_fps") or 30
        if actions.shape is None:
            raise InputError(
                f"The actions of {self.name} must be arrays or numbers; its space is {actions}. "
                "Flatten them in a wrapper, and pass a factory that applies it."
            )
        if cameras:
            return Survey(space, actions, cameras, False, limit, fps)
        with contextlib.closing(Observed(self._build(render=True), self.name)) as env:
            space = gym.spaces.Box(0, 255, (*rendered_size(env, self.size), 3), np.uint8)
        return Survey(space, actions, find_cameras(space), True, limit, fps)

    @property
    def max_steps(self) -> int:
        """The most steps that an episode takes."""
        return self.survey.limit or DEFAULT_MAX_STEPS

    @property
    def frame_size(self) -> Size:
        """(H, W) of the largest camera."""
        return max((c.layout.size for c in self.survey.cameras), key=lambda s: s[0] * s[1])

    @functools.cached_property
    def masker(self) -> Masker | None:
        """The source of its masks, checked on a few frames, or None if there is none."""
        with contextlib.closing(self._observed(None)) as env:
            return choose_masks(self.options.masks, env, self.survey.cameras)

    def describe(self) -> dict[str, Any]:
        """What tells this environment from another of the same name, as JSON."""
        kwargs = json.dumps(dict(self.options.env_kwargs or {}), default=repr, sort_keys=True)
        return {
            "env_kwargs": json.loads(kwargs),
            "max_steps": self.max_steps,
            "cameras": [camera.name for camera in self.survey.cameras],
        }

    def sized(self, size: int | None, default: Size | None) -> "OwnTask":
        """Sets the size of rendered frames: the user's, or else the policy's or the suite's."""
        wanted = (self.size or default) if size is None else check_size(size)
        task = self if wanted == self.size else dataclasses.replace(self, size=wanted)
        if size is not None and not task.survey.rendered:
            raise InputError(
                f"`size` is for an environment that is observed through render(), and {self.name} "
                "has images in its observations. Leave it out, and resize those in a factory."
            )
        return task

    def make(
        self,
        suite: str | Suite = "clean",
        clips: Clips | None = None,
        fixed_pixels: bool = False,
        masks: bool = False,
    ) -> gym.Env:
        """Builds it under a suite. With `masks`, `info["mask"]` has any that there are."""
        swaps = isinstance(get_suite(suite).scene, Video)
        if swaps and not self.masker:
            raise InputError(
                f"{get_suite(suite).name} swaps the background, and {self.name} has no masks. "
                "Pass --masks module:function, or use a suite of operators, such as vdcs."
            )
        env = self._observed(self.masker if masks or swaps else None)
        cameras = self.survey.cameras
        named = {"cameras": [c.name for c in cameras]} if cameras[0].name else {}
        settings: dict[str, Any] = {"backgrounds": clips, "fixed_pixels": fixed_pixels, **named}
        try:
            options = self.options
            return Corrupt(
                env, suite, layout=options.layout, value_range=options.value_range, **settings
            )
        except InputError:
            env.close()
            raise

    def make_blind(self) -> gym.Env:
        """Builds it for a policy that looks at nothing, so that no time goes to rendering."""
        return Observed(self._build(self.survey.rendered), self.name, self.max_steps)

    def _observed(self, masker: Masker | None) -> Observed:
        rendered = self.survey.rendered
        size = self.frame_size if rendered else None
        return Observed(self._build(rendered), self.name, self.max_steps, size, masker)

    def _build(self, render: bool) -> gym.Env:
        with contextlib.suppress(AllweatherError):  # an environment may need no OpenGL at all
            gl.backend()
        kwargs = dict(self.options.env_kwargs or {})
        with wrap_user_errors(f"Creating the environment {self.name}"):
            factory = self.factory or functools.partial(gym.make, self.name)
            if render and (
                not self.factory or "render_mode" in inspect.signature(factory).parameters
            ):
                kwargs.setdefault("render_mode", "rgb_array")
            env = factory(**kwargs)
        if not isinstance(env, gym.Env):
            raise InputError(
                f"{self.name} must return one gymnasium.Env; got {type(env).__name__}. Leave out "
                "vector wrappers: a Stable-Baselines3 frame stack is restored with the policy."
            )
        return env


TaskSource = str | Callable[..., gym.Env] | OwnTask


def resolve_task(task: TaskSource, options: Mapping[str, Any] | None = None) -> str | OwnTask:
    """Returns a registered task's name, or else the user's own task.

    Args:
        task: A task's name, a Gymnasium id, `module:factory` or a factory.
        options: Fields of `EnvOptions`.

    >>> resolve_task("cup-catch"), resolve_task("Pendulum-v1").max_steps
    ('ball-in-cup-catch', 200)
    """
    for key in options or ():
        check_choice("option", key, ENV_OPTIONS)
    settings = EnvOptions(**options or {})
    if settings.max_steps is not None:
        check_int("max_steps", settings.max_steps, 1)
    if not isinstance(settings.env_kwargs, Mapping | None):
        raise InputError(f"`env_kwargs` must be a dict; got {settings.env_kwargs!r}.")
    if isinstance(task, OwnTask):
        return task
    if callable(task):
        inner = getattr(task, "func", task)  # a partial
        name = getattr(inner, "__name__", type(inner).__name__)
        return OwnTask(f"{inner.__module__}:{name}", task, settings)
    if not isinstance(task, str):
        raise InputError(
            "A task is a name, a Gymnasium id, module:factory, or a function that builds a new "
            f"environment at each call; got {task!r}."
        )
    if re.fullmatch(r"[\w.]+:\w+", task):
        return OwnTask(task, import_object(task, "environment"), settings)
    # Through its id a task would always show the test clips, and RoboDesk's TV always shows some.
    task = "robodesk-tv" if task == "allweather/robodesk-tv-v0" else task
    if task in gym.registry or re.search(r"-v\d+$|[:/]", task):
        return OwnTask(task, None, settings)
    name = task_name(task)
    given = [key for key in ENV_OPTIONS if getattr(settings, key) != getattr(EnvOptions, key)]
    if "env_kwargs" in given and base_name(name) in OPTIONS:
        name = task_name(name, settings.env_kwargs)
        given.remove("env_kwargs")
    if given:
        raise InputError(
            f"`{given[0]}` is for a Gymnasium id or a factory, and {name} is a task of "
            "allweather's. Leave it out."
        )
    return name


def name_of(task: str | OwnTask) -> str:
    """What results call a task."""
    return task if isinstance(task, str) else task.name


def folder_name(task: str) -> str:
    """A task's name, as part of a folder's."""
    return re.sub(r"[^\w.-]+", "-", task).strip("-")


def _time_limit(env: gym.Env) -> int | None:
    for name in ("_max_episode_steps", "max_agent_steps"):  # TimeLimit's, and our own
        if env.has_wrapper_attr(name):
            return env.get_wrapper_attr(name)
    return None
