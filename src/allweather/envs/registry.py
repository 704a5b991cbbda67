"""The simulators by name. `import allweather` runs this, so it loads nothing heavy.

Options travel in a task's name, as in `robosuite-lift@robot=IIWA`. So results, policies and sweep
files tell the variants of a task apart with no field of their own.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import wrapt

from allweather.core.errors import InputError, check_choice


@dataclass(frozen=True)
class Entry:
    """How a task's `Simulator` is built.

    Attributes:
        build: A function of (*args, size, render, **options), or its "module:name".
        args: What tells it from the other tasks that `build` makes.
        family: Names the tasks whose returns share its scale. The default is that it stands alone.
        requires: The optional packages that it needs.
        options: The values that each option takes, the default first.
        clips_option: Unless this option is "off", `build` also takes the `clips` to play.
    """

    build: str | Callable[..., Any]
    args: tuple[str, ...] = ()
    family: str | None = None
    requires: tuple[str, ...] = ()
    options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    clips_option: str | None = None


# A test compares these with dm_control's own list.
DMC_DOMAINS = {
    "acrobot": "swingup swingup_sparse",
    "ball_in_cup": "catch",
    "cartpole": "balance balance_sparse swingup swingup_sparse two_poles three_poles",
    "cheetah": "run",
    "dog": "stand walk trot run fetch",
    "finger": "spin turn_easy turn_hard",
    "fish": "upright swim",
    "hopper": "stand hop",
    "humanoid": "stand walk run run_pure_state",
    "humanoid_CMU": "stand walk run",
    "lqr": "lqr_2_1 lqr_6_2",
    "manipulator": "bring_ball bring_peg insert_ball insert_peg",
    "pendulum": "swingup",
    "point_mass": "easy hard",
    "quadruped": "walk run escape fetch",
    "reacher": "easy hard",
    "stacker": "stack_2 stack_4",
    "swimmer": "swimmer6 swimmer15",
    "walker": "stand walk run",
}
ROBOTS = ("Panda", "IIWA", "Jaco", "Kinova3", "Sawyer", "UR5e", "XArm7")
CAMERAS = (
    "agentview",
    "birdview",
    "frontview",
    "sideview",
    "robot0_eye_in_hand",
    "robot0_robotview",
)
DISTRACTORS = ("video", "button", "flicker", "swing", "jitter")


def plain_name(name: str) -> str:
    """The spelling of task names: lower case, with hyphens."""
    return name.replace("_", "-").lower()


_DM_CONTROL = Entry("allweather.envs.mujoco.dmc:DmControl", (), "dm_control", ("dm_control",))
_ROBOSUITE = Entry(
    "allweather.envs.robosuite.simulator:Robosuite",
    family="robosuite",
    requires=("robosuite",),
    options={"robot": ROBOTS, "camera": CAMERAS},
)
SIMULATORS = {
    **{
        plain_name(f"{domain}-{task}"): replace(_DM_CONTROL, args=(domain, task))
        for domain, tasks in DMC_DOMAINS.items()
        for task in tasks.split()
    },
    "robosuite-door": replace(_ROBOSUITE, args=("Door",)),
    "robosuite-lift": replace(_ROBOSUITE, args=("Lift",)),
    "robodesk-tv": Entry(
        "allweather.envs.robodesk.simulator:RoboDesk",
        requires=("robodesk",),
        options=dict.fromkeys(DISTRACTORS, ("on", "off")),
        clips_option="video",
    ),
    "toy-dot": Entry("allweather.envs.toy:ToyDot"),
}
SHIPPED = tuple(SIMULATORS)
# Families whose returns run from 0 to 1000, so that they need neither decimals nor a floor.
NORMALISED_FAMILIES = ("dm_control",)
_SYNONYMS = {"cup-catch": "ball-in-cup-catch"}


def register_task(name: str, build: Callable[[Any, Any], Any]) -> None:
    """Adds a task, which then has every suite, both scenes, masks and a Gymnasium id.

    Args:
        name: Lower-case words joined by hyphens. A second call replaces the task.
        build: Takes (H, W), or None for its own size, and the render mode. It returns an object
            that meets `allweather.envs.simulator.Simulator`.
    """
    plain = isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9]*(-(?!v\d+$)[a-z0-9]+)*", name)
    if not plain or name in SHIPPED or name in _SYNONYMS:
        raise InputError(
            "A task's name is lower-case words joined by hyphens, with no version at its end, and "
            f"is not a shipped task's; got {name!r}."
        )
    if not callable(build):
        raise InputError(f"`build` must be a function of (size, render); got {build!r}.")
    SIMULATORS[name] = Entry(build)
    register_ids(name)


def register_ids(*tasks: str) -> None:
    """Gives tasks the id `allweather/TASK-v0`, now or as soon as Gymnasium is imported."""

    # Importing Gymnasium sets environment variables, so that is left to whoever uses it.
    @wrapt.when_imported("gymnasium")
    def register(gymnasium: Any) -> None:
        for task in tasks:
            if (name := f"allweather/{task}-v0") not in gymnasium.registry:
                entry_point = "allweather.envs.make:make_task"
                gymnasium.register(name, entry_point, kwargs={"task": task})


def base_name(task: str) -> str:
    """Returns a task's name without its options."""
    return task.partition("@")[0]


def task_family(task: str) -> str:
    """Names the tasks whose returns share a scale with this one's.

    >>> [task_family(task) for task in ("walker-run", "robosuite-lift@robot=IIWA", "toy-dot")]
    ['dm_control', 'robosuite', 'toy-dot']
    """
    entry = SIMULATORS.get(base_name(task))
    return (entry and entry.family) or task


def plays_clips(task: str) -> bool:
    """Whether a task shows the backgrounds whatever the suite, as RoboDesk does on its TV."""
    entry = SIMULATORS.get(base_name(task))
    option = entry.clips_option if entry else None
    return option is not None and written_options(task).get(option) != "off"


def written_options(task: str) -> dict[str, str]:
    """Returns the options in a task's name."""
    _, marked, text = task.partition("@")
    pairs = [part.partition("=") for part in text.split(",")] if marked else []
    options = {key.strip(): value.strip() for key, equals, value in pairs if equals}
    if len(options) < len(pairs):
        raise InputError(
            f"A task's options are written as robosuite-lift@robot=IIWA,camera=frontview, each "
            f"once; got {task!r}."
        )
    return options


def simulator_name(task: str, options: Mapping[str, object] | None = None) -> str:
    """Returns the one spelling of a registered task, with the options in its name and `options`.

    >>> simulator_name("cup_catch"), simulator_name("robodesk-tv@video=on", {"jitter": False})
    ('ball-in-cup-catch', 'robodesk-tv@jitter=off')
    """
    base = plain_name(base_name(str(task)))
    base = _SYNONYMS.get(base, base)
    check_choice("task", base, SIMULATORS)
    known, given = SIMULATORS[base].options, {**written_options(str(task)), **(options or {})}
    if given and not known:
        raise InputError(
            f"{base} has no options, and `{next(iter(given))}` is no argument of `make`. Check "
            "its spelling, or leave it out."
        )
    chosen = {}
    for key, value in given.items():
        check_choice(f"option of {base}", key, known)
        chosen[key] = ("on" if value else "off") if value in (True, False) else value
        if chosen[key] not in known[key]:
            raise InputError(f"{base} has no {key} {value!r}. Choose from {', '.join(known[key])}.")
    changed = [
        f"{k}={chosen[k]}" for k, (usual, *_) in known.items() if chosen.get(k, usual) != usual
    ]
    return f"{base}@{','.join(changed)}" if changed else base
