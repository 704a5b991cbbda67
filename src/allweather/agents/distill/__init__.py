"""`distill`: the quick way to a competent pixel policy. It trains on privileged state."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

from allweather.agents.base import Agent, Stage, stored_spec
from allweather.agents.distill.settings import PRESETS, Settings
from allweather.agents.distill.student import Student, StudentPolicy
from allweather.agents.distill.teacher import Teacher
from allweather.agents.schedule import Schedule
from allweather.agents.setup import Setup
from allweather.compute.weights import Weights
from allweather.core.errors import InputError, check_int
from allweather.envs.simulator import Script


def stages(settings: Settings, setup: Setup) -> Iterator[Stage]:
    """Lists the teacher's stage, unless one is reused, and then the student's."""
    size = setup.spec.size
    if not setup.task.has_state:
        raise InputError(
            "distill needs the simulator's true state, which only registered tasks give. "
            "Use an agent that learns from pixels, such as drqv2."
        )
    assert size
    # Below 16 px the student's last convolution has one cell, where oneDNN's gradients are wrong.
    check_int("For distill, the side of a frame", min(size), 16)
    make_state_env = setup.env_factory(pixels=False, clips=None)
    with make_state_env() as env:
        state, _ = env.reset(seed=0)
    for name in ("teacher_blind", "teacher_mirror"):
        for part in getattr(settings, name):
            check_int(f"Each of {name}, on {setup.task.name},", part, 0, len(state) - 1)
    weights = len(settings.teacher_bonus)
    check_int(f"The length of teacher_bonus, on {setup.task.name},", weights, 0, len(state))
    if settings.teacher:
        load_teacher(settings, setup)  # refuses one that does not suit
    share = 0 if settings.teacher else settings.teacher_share
    teacher_steps = math.ceil(share * settings.env_steps)
    make_schedule = functools.partial(
        Schedule,
        episode_steps=settings.episode_steps,
        warmup_steps=0,
        log_every=1,
        eval_every=settings.eval_every,
    )
    if teacher_steps:
        schedule = make_schedule(
            env_steps=teacher_steps,
            envs=4,
            updates_per_step=settings.teacher_updates_per_step,
            batch_size=settings.teacher_batch,
        )
        make_teacher = functools.partial(Teacher, settings, setup, len(state))
        yield Stage("teacher", make_teacher, make_state_env, schedule, state.nbytes)
    if student_steps := settings.env_steps - teacher_steps:
        schedule = make_schedule(
            env_steps=student_steps,
            envs=8,
            updates_per_step=settings.student_updates_per_step,
            batch_size=settings.student_batch,
            replay_rows=settings.student_replay,
        )
        yield Stage(
            "policy",
            lambda: Student(settings, setup, load_teacher(settings, setup)),
            setup.env_factory(state=True),
            schedule,
            state.nbytes + 3 * math.prod(size),
            setup.transforms(),
        )


def load_teacher(settings: Settings, setup: Setup) -> Weights | Script:
    """Reads what the student copies, from a file or a run folder, and checks that it suits."""
    path = Path(settings.teacher or setup.folder)
    spec = setup.spec
    if settings.teacher == "script" and not path.exists():
        return setup.task.require_script()
    kind = "policy" if settings.rehearse else "teacher"
    weights = Weights.load(path / f"{kind}.safetensors" if path.is_dir() else path, kind)
    if settings.rehearse:
        made_for = stored_spec(weights)
        for key in ("task", "scene", "size", "action_repeat"):
            if (value := getattr(made_for, key)) != getattr(spec, key):
                raise InputError(f"The policy in {path} has the {key} {value}. Use the same.")
        return weights
    task = weights.config["task"]
    repeat = weights.config["action_repeat"]
    if (task, repeat) != (spec.task, spec.action_repeat):
        raise InputError(
            f"The teacher in {path} is for {task} with action repeat {repeat}, not {spec.task} "
            f"with {spec.action_repeat}. Name another, or leave it out to train one."
        )
    return weights


DISTILL = Agent(PRESETS, stages, StudentPolicy.load)
