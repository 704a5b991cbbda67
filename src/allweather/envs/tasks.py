"""The registry of tasks, and `make`."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import gymnasium as gym

from allweather.core.errors import InputError, check_choice, check_int
from allweather.core.files import StrPath
from allweather.corruptions.backgrounds import SPLITS, Clips, clips_for, make_backdrop, open_clips
from allweather.corruptions.scenes import Colours, Video
from allweather.corruptions.suites import Suite, get_suite
from allweather.envs.ids import register_id
from allweather.envs.mujoco import dmc
from allweather.envs.options import base_name, with_options, written_options
from allweather.envs.robodesk.simulator import RoboDesk
from allweather.envs.robosuite import simulator as robosuite
from allweather.envs.simulator import PixelEnv, RenderMode, Scene, Simulator, StateEnv
from allweather.envs.toy import ToyDot
from allweather.media.frames import Size, check_size
from allweather.wrappers.corrupt import Corrupt

MAX_RENDER_SIDE = 4096

TASKS: dict[str, Callable[..., Simulator]] = {
    **dmc.TASKS,
    **robosuite.TASKS,
    "robodesk-tv": RoboDesk,
    "toy-dot": ToyDot,
}
_SHIPPED = frozenset(TASKS)
_ALIASES = {"cup-catch": "ball-in-cup-catch"}


def register_task(name: str, build: Callable[[Size | None, RenderMode], Simulator]) -> None:
    """Adds a task, which then has every suite, both scenes, masks and a Gymnasium id.

    Args:
        name: Lower-case words joined by hyphens. A second call replaces the task.
        build: Takes (H, W), or None for its own size, and the render mode. It returns an object
            that meets `allweather.envs.simulator.Simulator`.
    """
    plain = isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9]*(-(?!v\d+$)[a-z0-9]+)*", name)
    if not plain or name in _SHIPPED or name in _ALIASES:
        raise InputError(
            "A task's name is lower-case words joined by hyphens, with no version at its end, and "
            f"is not a shipped task's; got {name!r}."
        )
    if not callable(build):
        raise InputError(f"`build` must be a function of (size, render); got {build!r}.")
    TASKS[name] = build
    register_id(name)


def task_name(task: str, options: Mapping[str, Any] | None = None) -> str:
    """Returns the registered spelling of a task, with the options in its name and `options`.

    >>> task_name("finger_turn_hard"), task_name("cup-catch")
    ('finger-turn-hard', 'ball-in-cup-catch')
    """
    name = base_name(str(task)).replace("_", "-").lower()
    name = _ALIASES.get(name, name)
    check_choice("task", name, TASKS)
    return with_options(name, written_options(str(task)) | dict(options or {}))


def plays_clips(task: str) -> bool:
    """Whether a task shows the backgrounds whatever the suite, as RoboDesk does on its TV."""
    return base_name(task) == "robodesk-tv" and written_options(task).get("video") != "off"


def task_clips(
    task: str, suites: Sequence[str | Suite], backgrounds: StrPath | Clips | None, split: str
) -> Clips | None:
    """Opens the backgrounds if the task or a suite shows them. If none does, refuses a folder."""
    if not plays_clips(task):
        return clips_for(suites, backgrounds, split)
    check_choice("split", split, SPLITS)
    return open_clips(backgrounds, split)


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
    name = task_name(task, options)
    suite = get_suite(suite)
    check_choice("scene", scene, get_args(Scene))
    check_choice("render mode", render, get_args(RenderMode))
    clips = task_clips(name, [suite], backgrounds, split)
    backdrop = make_backdrop(suite, clips, split) if isinstance(suite.scene, Video) else None
    size = suite.size if size is None else size
    simulator = _build(
        name, None if size is None else check_size(size, MAX_RENDER_SIDE), render, clips
    )
    if backdrop and hasattr(simulator, "backdrop"):
        backdrop = simulator.backdrop(backdrop)
    change = suite.scene if isinstance(suite.scene, Colours) else backdrop
    env = PixelEnv(simulator, _repeat(simulator, action_repeat), scene, masks, state, change)
    return Corrupt(env, dataclasses.replace(suite, scene=None), fixed_pixels=fixed_pixels)


def make_state_env(
    task: str, action_repeat: int | None = None, clips: Clips | None = None
) -> StateEnv:
    """Builds the task with its true state as the observation. `clips` are for RoboDesk's TV."""
    simulator = _build(task_name(task), None, "fast", clips)
    return StateEnv(simulator, _repeat(simulator, action_repeat))


def _build(name: str, size: Size | None, render: RenderMode, clips: Clips | None) -> Simulator:
    shown = {"clips": clips} if plays_clips(name) else {}
    return TASKS[base_name(name)](size, render, **written_options(name), **shown)


def _repeat(simulator: Simulator, action_repeat: int | None) -> int:
    if action_repeat is None:
        return simulator.action_repeat
    return check_int("action_repeat", action_repeat, 1, simulator.max_env_steps)
