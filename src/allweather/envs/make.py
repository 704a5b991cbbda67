"""From what a user calls a task to its record, and to its environment."""

import contextlib
import dataclasses
import functools
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from allweather.core.errors import InputError, check_choice, check_int
from allweather.core.files import StrPath
from allweather.core.fingerprint import source_hash
from allweather.core.imports import callable_name, import_object, is_import
from allweather.corruptions.backgrounds import Clips
from allweather.corruptions.suites import Suite, get_suite
from allweather.envs import requirements
from allweather.envs.external.task import ENV_OPTIONS, EnvOptions, Preprocess, external_task
from allweather.envs.mujoco import gl
from allweather.envs.registry import (
    SIMULATORS,
    Entry,
    base_name,
    plays_clips,
    simulator_name,
    written_options,
)
from allweather.envs.simulated import PixelEnv, StateEnv
from allweather.envs.simulator import RenderMode, Scene, Simulator, WithDefaults
from allweather.envs.task import EnvConfig, Task, frame_size, task_clips
from allweather.wrappers.cameras import find_cameras, frame_space
from allweather.wrappers.corrupt import Corrupt

TaskSource = str | Callable[..., gym.Env] | Task
_RENDER_MODES = ["rgb_array"]


def make(
    task: str,
    suite: str | Suite = "clean",
    scene: Scene = "full",
    size: int | Sequence[int] | None = None,
    action_repeat: int | None = None,
    render: RenderMode = "fast",
    masks: bool = False,
    backgrounds: StrPath | Clips | None = None,
    split: str = "test",
    *,
    fixed_pixels: bool = False,
    state: bool = False,
    **options: Any,
) -> gym.Env:
    """Builds a Gymnasium environment whose observations are (H, W, 3) uint8 frames.

    `info` holds `corruption`, the names of what is active joined by "+", or "clean"; the highest
    `severity` among its operators; and under a video suite the background's `clip`. The
    robosuite tasks add `success`.

    Args:
        task: `domain-task` for any task of the dm_control suite, such as "walker-walk";
            "robosuite-door", "robosuite-lift", "robodesk-tv"; or "toy-dot".
        suite: What corrupts the frames: "clean", "vdcs", "rain@0.9", "video-hard+vdcs" and so on.
        scene: "full", or "foreground" for the agent and its task's objects on black.
        size: A side or (H, W), each from 8 to 4096. The default is the task's own: 84 for
            dm_control, 168 for robosuite and 96 for RoboDesk; or 64 for vdcs-release.
        action_repeat: Env steps to an agent step. The default is the task's own, 2.
        render: "fast", or "exact", whose full scene equals the simulator's pixel for pixel.
        masks: Adds to `info` the `mask`, (H, W) bool, the `clean` frame and the `foreground`.
        backgrounds: A folder of videos or of frame folders, for a suite that replaces the
            background, or for RoboDesk's TV. The default is generated scenes. Where nothing would
            show it, a folder is refused.
        split: "train", "test" or "all": the share of the backgrounds that such a suite draws on.
        fixed_pixels: Keeps the operators' lengths and counts as at 84 px, whatever the size.
        state: Adds the simulator's true `state`, (D,) float32, to `info`.
        **options: For robosuite, `robot` and `camera`. For RoboDesk, False switches off `video`,
            `button`, `flicker`, `swing` or `jitter`.

    >>> env = make("cartpole-swingup", suite="rain", size=64)
    >>> obs, info = env.reset(seed=0)
    >>> obs.shape, info["corruption"]
    ((64, 64, 3), 'rain')
    """
    name, suite = simulator_name(task, options), get_suite(suite)
    config = EnvConfig(
        suite=suite,
        scene=scene,
        size=frame_size(size),
        action_repeat=action_repeat,
        render=render,
        clips=task_clips(name, [suite], backgrounds, split),
        fixed_pixels=fixed_pixels,
        masks=masks,
        state=state,
    )
    return _make_env(name, SIMULATORS[base_name(name)], config)


def find_task(
    source: TaskSource,
    options: Mapping[str, Any] | None = None,
    preprocess: Preprocess | None = None,
) -> Task:
    """Returns a task's record, for which it builds the environment once.

    Args:
        source: A task's name, a Gymnasium id, `module:factory` or a factory.
        options: Fields of `EnvOptions`.
        preprocess: A user's wrappers, to stand after the corruption and the adapter.

    >>> find_task("toy_dot").size, find_task("Pendulum-v1").max_env_steps
    ((32, 32), 200)
    """
    if isinstance(source, Task):
        return source
    for key in options or ():
        check_choice("option", key, ENV_OPTIONS)
    settings = EnvOptions(**options or {})
    name = task_name(source, settings.env_kwargs)
    if callable(source) or _is_id(name):
        gl.prepare()
        factory = source if callable(source) else None
        if not factory and is_import(name):
            factory = import_object(name, "environment")
        return external_task(name, factory, settings, preprocess)
    if preprocess:
        raise InputError(
            f"`preprocess` is for a Gymnasium id or a factory. For this task, pass its id, "
            f"allweather/{base_name(name)}-v0."
        )
    entry = SIMULATORS[base_name(name)]
    for key, value in vars(settings).items():
        if value != getattr(EnvOptions, key) and not (key == "env_kwargs" and entry.options):
            raise InputError(
                f"`{key}` is for a Gymnasium id or a factory, and {name} is a task of "
                "allweather's. Leave it out."
            )
    return _shipped_task(name) if isinstance(entry.build, str) else _simulator_task(name)


def task_name(source: TaskSource, env_kwargs: Mapping[str, Any] | None = None) -> str:
    """What results call a task. Nothing is built or imported."""
    if isinstance(source, Task):
        return source.name
    if callable(source):
        return callable_name(source)
    if not isinstance(source, str):
        raise InputError(
            "A task is a name, a Gymnasium id, module:factory, or a function that builds a new "
            f"environment at each call; got {source!r}."
        )
    # Through its id a task would always show the test clips.
    if (by_id := re.fullmatch(r"allweather/(.*)-v0", source)) and plays_clips(by_id[1]):
        source = by_id[1]
    if _is_id(source):
        return source
    name = simulator_name(source)
    return simulator_name(name, env_kwargs) if SIMULATORS[base_name(name)].options else name


def is_variant(source: TaskSource, name: str) -> bool:
    """Whether a task may be the named one, perhaps with other options. A factory may be any."""
    given = task_name(source)
    if callable(source) or is_import(given) or not getattr(source, "is_named", True):
        return True
    base = base_name(task_name(name))
    return base_name(given) in (base, f"allweather/{base}-v0")


def _is_id(name: str) -> bool:
    return name in gym.registry or bool(re.search(r"-v\d+$|[:/]", name))


def _make_simulator(name: str, entry: Entry, config: EnvConfig) -> Simulator:
    requirements.require_task(name)
    build = pkgutil.resolve_name(entry.build) if isinstance(entry.build, str) else entry.build
    size = frame_size(config.size or config.suite.size)
    clips = {"clips": config.clips} if plays_clips(name) else {}
    simulator = build(*entry.args, size, config.render, **written_options(name), **clips)
    return simulator if Simulator in type(simulator).__mro__ else WithDefaults(simulator)


def _make_env(name: str, entry: Entry, config: EnvConfig) -> gym.Env:
    """The one builder of every simulator's environments."""
    simulator = _make_simulator(name, entry, config)
    repeat = config.action_repeat or simulator.action_repeat
    repeat = check_int("action_repeat", repeat, 1, simulator.max_env_steps)
    if not config.pixels:
        return StateEnv(simulator, repeat)
    operators = dataclasses.replace(config.suite, scene=None)
    return Corrupt(PixelEnv(simulator, repeat, config), operators, fixed_pixels=config.fixed_pixels)


def _simulator_task(name: str) -> Task:
    entry = SIMULATORS[base_name(name)]
    with contextlib.closing(_make_simulator(name, entry, EnvConfig())) as simulator:
        space = frame_space(simulator.size)
        return Task(
            name=name,
            make=functools.partial(_make_env, name, entry),
            has_masks=lambda config: True,
            observation_space=space,
            action_space=StateEnv(simulator, 1).action_space,
            cameras=find_cameras(space),
            max_env_steps=simulator.max_env_steps,
            step_seconds=simulator.step_seconds,
            action_repeat=simulator.action_repeat,
            scenes=("full", "foreground"),
            resizable=True,
            agent_ready=True,
            positions=simulator.positions(),
            script=simulator.script(),
            has_success=simulator.has_success,
            may_terminate=simulator.may_terminate,
            needs_baseline=simulator.needs_baseline,
            lightweight=True,
            code=source_hash([entry.build, getattr(simulator, "_simulator", simulator)]),
            needs_check=False,
            requires=entry.requires,
        )


_shipped_task = functools.cache(_simulator_task)


class Registered(gym.Wrapper):
    """Keeps the wrappers of `make` out of the spec, whose arguments already rebuild them."""

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.unwrapped.spec


def make_task(task: str, render_mode: str | None = None, **options: Any) -> gym.Env:
    """`make`, as Gymnasium calls it for an id. A task renders whether or not it is asked to."""
    if render_mode is not None:
        check_choice("render_mode", render_mode, _RENDER_MODES)
    return Registered(make(task, **options))


# From this Gymnasium knows to provide "human" and "rgb_array_list" with its own wrappers.
make_task.metadata = {"render_modes": _RENDER_MODES}  # type: ignore[attr-defined]
