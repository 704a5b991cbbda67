"""A user's environment, from a Gymnasium id or a factory, as a task."""

import contextlib
import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from allweather.core.bounds import Count, check_fields
from allweather.core.errors import InputError
from allweather.core.fingerprint import source_hash
from allweather.core.imports import callable_name, import_object, is_import, wrap_user_errors
from allweather.envs.external.masks import MaskChoice, Masker, choose_masks
from allweather.envs.external.observed import Observed, Tap
from allweather.envs.external.scored import Monitor, Scored, layers
from allweather.envs.task import EnvConfig, Task, sample_action
from allweather.media.frames import Size
from allweather.wrappers.api import check_env
from allweather.wrappers.base import rendered_size
from allweather.wrappers.cameras import Axes, Camera, Names, Ranges, find_cameras, frame_space
from allweather.wrappers.corrupt import Corrupt
from allweather.wrappers.transform import stack_size
from allweather.wrappers.viewers import isolate_viewers

DEFAULT_MAX_STEPS = 1000

Factory = Callable[..., Any]
Preprocess = str | Callable[[gym.Env], gym.Env]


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
        layout: Their axes, such as CHW, THW or VHWC (views), where the shape does not settle them.
        value_range: Their black and white, where the space's bounds do not settle them.
        shared_weather: Gives all its cameras the same operator and severity, as in one room.
        unseeded: Accepts an environment or a policy that a seed does not fix, such as a real robot.
            Episodes then neither pair up nor repeat.
    """

    env_kwargs: Mapping[str, Any] | None = None
    max_steps: Count | None = None
    masks: MaskChoice = "auto"
    cameras: Names = None
    layout: Axes = None
    value_range: Ranges = None
    shared_weather: bool = False
    unseeded: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.env_kwargs, Mapping | None):
            raise InputError(f"`env_kwargs` must be a dict; got {self.env_kwargs!r}.")


ENV_OPTIONS = tuple(field.name for field in dataclasses.fields(EnvOptions))


def pop_env_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes the fields of `EnvOptions` out of a command's `**settings`."""
    return {key: settings.pop(key) for key in ENV_OPTIONS if key in settings}


def external_task(
    name: str, factory: Factory | None, options: EnvOptions, preprocess: Preprocess | None = None
) -> Task:
    """Reads the facts off an instance. With no factory, `name` is a Gymnasium id."""
    builder = _Builder(name, factory, options)
    with contextlib.closing(Observed(builder.build(render=False), name)) as env:
        stack = stack_size(env.has_wrapper_attr, env.get_wrapper_attr)
        space, facts = env.observation_space, _Facts.of(env)
        cameras = find_cameras(space, options.cameras, options.layout, options.value_range, stack)
        seconds = _step_seconds(env)
    if not cameras:
        with contextlib.closing(Observed(builder.build(render=True), name)) as env:
            builder.size = rendered_size(env, None)
        space = frame_space(builder.size)
        cameras = find_cameras(space)
    builder.cameras = cameras
    preprocessed = None
    kwargs = json.dumps(dict(options.env_kwargs or {}), default=repr, sort_keys=True)
    settings = {"env_kwargs": json.loads(kwargs), "cameras": [camera.name for camera in cameras]}
    if options.shared_weather:
        settings["shared_weather"] = True
    if preprocess:
        settings["preprocess"], builder.preprocess = _named_preprocess(preprocess)
        with builder.make(EnvConfig(pixels=False)) as env:
            space, facts = env.observation_space, _Facts.of(env)
            preprocessed = _visible_cameras(env)
        with builder.make(EnvConfig(pixels=False)) as env:
            builder.frame_skip = _frame_skip(env)
    if facts.actions.shape is None:
        raise InputError(
            f"The actions of {name} must be arrays or numbers; its space is {facts.actions}. "
            "Flatten them in a wrapper, and pass a factory that applies it."
        )
    limit = min(filter(None, (options.max_steps, facts.time_limit)), default=None)
    builder.max_steps = settings["max_steps"] = int(limit or DEFAULT_MAX_STEPS)
    no_limit = (
        f"{name} declares no time limit, so episodes are cut off after {builder.max_steps} steps. "
        "Choose another limit with --max-steps."
    )
    return Task(
        name=name,
        make=builder.make,
        has_masks=lambda config: builder.masker(config) is not None,
        observation_space=space,
        action_space=facts.actions,
        cameras=cameras,
        policy_cameras=preprocessed,
        max_env_steps=builder.max_steps,
        step_seconds=seconds,
        resizable=builder.size is not None and not preprocess,
        is_named=factory is None and not preprocess,
        code=source_hash([factory, builder.preprocess, *facts.layers]),
        may_restart=facts.monitored,
        unseeded=options.unseeded,
        settings=settings,
        row_defaults={"render": None, "success": None, "baseline": False},
        warnings=() if limit else (no_limit,),
    )


class _Facts(NamedTuple):
    """What the wrappers of `preprocess` may change."""

    actions: gym.Space
    time_limit: int | None
    monitored: bool
    layers: list[gym.Env]

    @classmethod
    def of(cls, env: gym.Env) -> "_Facts":
        return cls(
            env.action_space, _time_limit(env), Monitor.find(env) is not None, [*layers(env)]
        )


@dataclass
class _Builder:
    """Puts a user's environment under a suite. `size` is that of `render()`, if it is observed."""

    name: str
    factory: Factory | None
    options: EnvOptions
    cameras: Sequence[Camera] = ()
    size: Size | None = None
    max_steps: int = DEFAULT_MAX_STEPS
    preprocess: Factory | None = None
    frame_skip: int = 1
    maskers: dict[Size | None, Masker | None] = field(default_factory=dict)

    def build(self, render: bool) -> gym.Env:
        """Returns the user's environment as it comes."""
        kwargs, factory = dict(self.options.env_kwargs or {}), self.factory
        with wrap_user_errors(f"Creating the environment {self.name}"):
            if render and (not factory or "render_mode" in inspect.signature(factory).parameters):
                kwargs.setdefault("render_mode", "rgb_array")
            env = factory(**kwargs) if factory else gym.make(self.name, **kwargs)
        isolate_viewers()
        return check_env(env, f"The result of {self.name}")

    def make(self, config: EnvConfig) -> gym.Env:
        """Builds all the layers: `Observed`, `Corrupt`, any `Tap` and `preprocess`, `Scored`."""
        masker = self.masker(config) if config.masks or config.swaps_background else None
        if config.swaps_background and not masker:
            raise InputError(
                f"{config.suite.name} swaps the background, and {self.name} has no masks. "
                "Pass --masks module:function, or use a suite of operators, such as vdcs."
            )
        size = self._size(config) if config.pixels or self.preprocess else None
        with contextlib.ExitStack() as closing:
            env = closing.enter_context(self._observed(size, masker))
            if config.pixels:
                env = self._corrupted(env, config)
            tap = None
            if self.preprocess:
                tap = Tap(env)
                with wrap_user_errors("`preprocess`"):
                    env = self.preprocess(tap)
                env = check_env(env, "The result of `preprocess`")
            closing.pop_all()
        return Scored(env, self.name, self.max_steps, tap, config.monitored)

    def masker(self, config: EnvConfig) -> Masker | None:
        """The source of its masks, checked on a few frames, or None if there is none."""
        if (size := self._size(config)) not in self.maskers:
            cameras = find_cameras(frame_space(size)) if size else self.cameras
            with Scored(self._observed(size), self.name, self.max_steps) as env:
                self.maskers[size] = choose_masks(self.options.masks, env, cameras)
        return self.maskers[size]

    def _size(self, config: EnvConfig) -> Size | None:
        return self.size and (config.size or self.size)

    def _observed(self, size: Size | None, masker: Masker | None = None) -> gym.Env:
        return Observed(self.build(render=self.size is not None), self.name, size, masker)

    def _corrupted(self, env: gym.Env, config: EnvConfig) -> gym.Env:
        return Corrupt(
            env,
            config.suite,
            cameras=[camera.name for camera in self.cameras if camera.name] or None,
            layout=self.options.layout,
            value_range=self.options.value_range,
            fixed_pixels=config.fixed_pixels,
            backgrounds=config.clips if config.swaps_background else None,
            shared_weather=self.options.shared_weather,
            frame_skip=self.frame_skip,
        )


def _named_preprocess(source: Preprocess) -> tuple[str, Factory]:
    function = import_object(str(source), "wrappers") if is_import(source) else source
    if not callable(function):
        raise InputError(
            "`preprocess` is a function from environment to environment, or its module:function; "
            f"got {source!r}."
        )
    return source if isinstance(source, str) else callable_name(function), function


def _visible_cameras(env: gym.Env) -> list[Camera]:
    """The images in what a user's wrappers give, which may be features of any form."""
    stack = stack_size(env.has_wrapper_attr, env.get_wrapper_attr)
    try:
        cameras, (obs, _) = find_cameras(env.observation_space, stack=stack), env.reset(seed=0)
        for camera in cameras:
            camera.read(obs)
    except InputError:
        return []
    return cameras


def _frame_skip(env: Any) -> int:
    """Counts the camera's frames in an agent's step."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    _, info = env.reset(seed=0)
    before = env.tap.frames
    env.step(sample_action(actions, info.get("action_masks")))
    return max(env.tap.frames - before, 1)


def _step_seconds(env: gym.Env) -> float | None:
    """The simulated time of a step, if the environment tells."""
    fps = env.metadata.get("render_fps")
    if isinstance(dt := getattr(env.unwrapped, "dt", None), float) and dt > 0:
        # Some name their physics engine's step so, and make many in one of theirs.
        return None if fps and dt * fps < 0.2 else dt
    if hasattr(env.unwrapped, "ale"):  # its render_fps is not the console's 60
        skip = getattr(env.unwrapped, "_frameskip", 1)  # a pair is a half-open range
        return float(np.mean(range(*skip)) if isinstance(skip, tuple) else skip) / 60
    return 1 / fps if fps else None


def _time_limit(env: gym.Env) -> int | None:
    for name in ("_max_episode_steps", "max_agent_steps"):  # TimeLimit's, and a simulator's
        if env.has_wrapper_attr(name):
            return env.get_wrapper_attr(name)
    spec = env.unwrapped.spec
    return spec.kwargs.get("max_num_frames_per_episode") if spec else None  # Atari's
