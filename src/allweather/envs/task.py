"""A task is a record of facts and one `make`. Other layers read those, never its kind or name."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.bounds import Count, check_fields
from allweather.core.errors import InputError, check_choice, check_int
from allweather.core.files import StrPath
from allweather.corruptions.backgrounds import SPLITS, Clips, clips_for, open_clips
from allweather.corruptions.suites import Suite, Video, get_suite
from allweather.envs.registry import plays_clips, task_family
from allweather.envs.simulator import RenderMode, Scene, Script
from allweather.media.frames import Size, check_size
from allweather.wrappers.cameras import Camera, find_cameras, frame_space

MAX_RENDER_SIDE = 4096


@dataclass(frozen=True, kw_only=True)
class EnvConfig:
    """One environment of a task.

    Attributes:
        size: (H, W) of its largest camera, or None for the task's.
        action_repeat: Env steps to an agent step, or None for the task's.
        clips: The backgrounds, for a suite or a task that shows any.
        fixed_pixels: Whether the operators keep their lengths and counts as at 84 px.
        masks: Whether `info` has the `mask`, and what else the task knows of the clean frame.
        state: Whether `info` has the true `state`.
        pixels: False skips the drawing, for a policy that looks at no frame. The observation is
            then the true state, where the task has one.
        monitored: Whether rewards and the episode's end are those of a monitor among a user's
            wrappers, as for a score, rather than those that an agent learns from.
    """

    suite: Suite = field(default_factory=lambda: get_suite("clean"))
    scene: Scene = "full"
    size: Size | None = None
    action_repeat: Count | None = None
    render: RenderMode = "fast"
    clips: Clips | None = None
    fixed_pixels: bool = False
    masks: bool = False
    state: bool = False
    pixels: bool = True
    monitored: bool = False

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def swaps_background(self) -> bool:
        """Whether the suite plays a video behind the foreground."""
        return isinstance(self.suite.scene, Video)


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """What is known of a task. The defaults suit an environment that promises nothing.

    `Simulator` describes the fields that are not listed here.

    Attributes:
        has_masks: Says whether an environment can give foreground masks.
        observation_space: What a policy is given, at its default size.
        cameras: The images that are corrupted and repaired.
        policy_cameras: Where a user's wrappers come after those, the images that they give.
        step_seconds: The time from one frame of its cameras to the next, if it is known.
        action_repeat: The usual env steps to an agent step, or None if it repeats no action.
        scenes: What its cameras can show.
        resizable: Whether its observation is one frame, which it draws at any size.
        agent_ready: Whether its actions also lie in [−1, 1], so that agents need no `Interface`.
        positions: (D,) bool: the parts of its true state that a frame can show, or None if it has
            no such state. With one, `masks` also gives the `clean` and the `foreground` frame.
        lightweight: Whether many of its environments may be open at once without being asked for.
        is_named: Whether its name says what it is. A factory may build anything.
        code: Hashes the source of its environment, unless that is allweather's.
        needs_check: Whether it must be tried before a run, as its seeding is a user's work.
        may_restart: Whether an episode may go on after a lost life, with `restarted` in `info`.
        unseeded: Whether the user accepts episodes that a seed does not fix.
        checked: What that trial found, kept for the next step of a command.
        requires: The optional packages that it needs.
        settings: What tells it from another task of the same name, as JSON.
        row_defaults: What else its rows of `episodes.jsonl` hold.
        warnings: What a user should know before they trust its scores.
    """

    name: str
    make: Callable[[EnvConfig], gym.Env]
    has_masks: Callable[[EnvConfig], bool]
    observation_space: gym.Space
    action_space: gym.Space
    cameras: Sequence[Camera]
    max_env_steps: int
    step_seconds: float | None
    policy_cameras: Sequence[Camera] | None = None
    action_repeat: int | None = None
    scenes: tuple[Scene, ...] = ("full",)
    resizable: bool = False
    agent_ready: bool = False
    positions: np.ndarray | None = None
    script: Script | None = None
    has_success: bool | None = None
    may_terminate: bool = True
    needs_baseline: bool = True
    lightweight: bool = False
    is_named: bool = True
    code: str | None = None
    needs_check: bool = True
    may_restart: bool = False
    unseeded: bool = False
    checked: dict[str, Any] = field(default_factory=dict)
    requires: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    row_defaults: Mapping[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @property
    def size(self) -> Size:
        """(H, W) of its largest camera."""
        return max((camera.layout.size for camera in self.cameras), key=math.prod)

    @property
    def family(self) -> str:
        """Names the tasks whose returns share its scale."""
        return task_family(self.name)

    @property
    def has_state(self) -> bool:
        """Whether it knows its true state, and its frames without their corruption."""
        return self.positions is not None

    @property
    def plays_clips(self) -> bool:
        """Whether it shows the backgrounds under any suite."""
        return plays_clips(self.name)

    def configure(
        self, config: EnvConfig, size: Size | None = None, action_repeat: int | None = None
    ) -> tuple["Task", EnvConfig]:
        """Refuses what the task cannot do, and fills in what `config` leaves open.

        `size` and `action_repeat` are preferences, such as a policy's. They count only where the
        task has the choice.

        Returns:
            The task with its spaces and cameras at that size, and the whole config.
        """
        if config.scene not in self.scenes:
            raise InputError(f"{self.name} has only the scene that it draws. Leave `scene` out.")
        if config.size and not self.resizable:
            raise InputError(
                f"`size` is for an environment that is observed through render(), and {self.name} "
                "has images in its observations, or `preprocess`. Leave it out, and resize those "
                "in a wrapper."
            )
        if self.action_repeat:
            action_repeat = config.action_repeat or action_repeat or self.action_repeat
            action_repeat = check_int("action_repeat", action_repeat, 1, self.max_env_steps)
        elif config.action_repeat in (None, 1):
            action_repeat = None
        else:
            raise InputError(
                f"{self.name} takes one step to an action. Leave `action_repeat` out; a factory "
                "can apply a wrapper that repeats."
            )
        task = self
        if self.resizable:
            wanted = config.size or size or config.suite.size or self.size
            space = frame_space(check_size(wanted, MAX_RENDER_SIDE))
            task = dataclasses.replace(self, observation_space=space, cameras=find_cameras(space))
        return task, dataclasses.replace(config, size=task.size, action_repeat=action_repeat)

    def require_script(self) -> Script:
        """Returns its script, or says that it has none."""
        if not self.script:
            raise InputError(
                f"{self.name} has no script. There is one only for robosuite-door and "
                "robosuite-lift, with the Panda. Train a teacher or a policy."
            )
        return self.script

    def max_steps(self, config: EnvConfig) -> int:
        """The most agent steps that an episode has."""
        return -(-self.max_env_steps // (config.action_repeat or 1))

    def fps(self, config: EnvConfig) -> float:
        """The rate to play an environment's frames at."""
        return max(round(1 / ((self.step_seconds or 1 / 30) * (config.action_repeat or 1))), 1)

    def clips_shown(self, config: EnvConfig) -> Clips | None:
        """The backgrounds that an environment shows."""
        return config.clips if config.swaps_background or self.plays_clips else None

    def suite_hash(self, config: EnvConfig) -> str:
        """Identifies the suite as an environment applies it."""
        clips = self.clips_shown(config)
        return config.suite.hash(config.fixed_pixels, clips.hash if clips else None)


def frame_size(size: int | Sequence[int] | None) -> Size | None:
    """Reads a `size` to draw at: a side, (H, W), or None for the default."""
    return None if size is None else check_size(size, MAX_RENDER_SIDE)


def sample_action(space: gym.Space, masks: Any = None) -> Any:
    """Draws an action, among those that an environment's `action_masks` allow if it has any."""
    allowed = np.ravel([] if masks is None else masks)
    if isinstance(space, gym.spaces.Discrete) and len(allowed) == space.n:
        return space.sample(allowed.astype(bool).astype(np.int8))
    return space.sample()


def task_clips(
    task: str, suites: Sequence[str | Suite], backgrounds: StrPath | Clips | None, split: str
) -> Clips | None:
    """Opens the backgrounds if the task or a suite shows them. If none does, refuses a folder."""
    if not plays_clips(task):
        return clips_for(suites, backgrounds, split)
    check_choice("split", split, SPLITS)
    return open_clips(backgrounds, split)
