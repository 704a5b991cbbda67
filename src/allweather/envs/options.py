"""The options of the manipulation tasks, which travel in the name: `robosuite-lift@robot=IIWA`.

So results, policies and sweep files tell the variants of a task apart with no field of their own.
"""

from collections.abc import Mapping

import numpy as np

from allweather.core.errors import InputError, check_choice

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

# The first value of each is its default.
OPTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "robosuite-door": {"robot": ROBOTS, "camera": CAMERAS},
    "robosuite-lift": {"robot": ROBOTS, "camera": CAMERAS},
    "robodesk-tv": dict.fromkeys(DISTRACTORS, ("on", "off")),
}


def base_name(task: str) -> str:
    """Returns a task's name without its options."""
    return task.partition("@")[0]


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


def with_options(base: str, options: Mapping[str, object]) -> str:
    """Checks the options, and returns the one spelling of the task that has them.

    >>> with_options("robodesk-tv", {"jitter": False, "video": "on"})
    'robodesk-tv@jitter=off'
    """
    known = OPTIONS.get(base, {})
    if options and not known:
        raise InputError(
            f"{base} has no options, and `{next(iter(options))}` is no argument of `make`. Check "
            "its spelling, or leave it out."
        )
    chosen = {}
    for key, value in options.items():
        check_choice(f"option of {base}", key, known)
        chosen[key] = ("on" if value else "off") if isinstance(value, bool | np.bool_) else value
        if chosen[key] not in known[key]:
            raise InputError(f"{base} has no {key} {value!r}. Choose from {', '.join(known[key])}.")
    changed = [
        f"{k}={chosen[k]}" for k, (usual, *_) in known.items() if chosen.get(k, usual) != usual
    ]
    return f"{base}@{','.join(changed)}" if changed else base
