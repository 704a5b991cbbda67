"""`distill`: the quick way to a competent pixel policy. It trains on privileged state."""

import math
from pathlib import Path

from allweather.agents.base import Agent, Stage, stored_spec
from allweather.agents.distill.settings import PRESETS, Settings
from allweather.agents.distill.student import Rehearsal, Student, StudentPolicy
from allweather.agents.distill.teacher import Teacher
from allweather.agents.setup import Setup
from allweather.compute.weights import Weights
from allweather.core.errors import InputError, check_int
from allweather.envs.simulator import Script


def stages(settings: Settings, setup: Setup) -> list[Stage]:
    """Lists the teacher's stage, unless one is reused, and then the student's."""
    task = setup.spec.task
    size = setup.spec.size
    if not setup.task.has_state:
        raise InputError(
            "distill needs the simulator's true state, which only registered tasks give. "
            "Use an agent that learns from pixels, such as drqv2."
        )
    assert task and size
    # Below 16 px the student's last convolution has one cell, where oneDNN's gradients are wrong.
    check_int("For distill, the side of a frame", min(size), 16)
    make_state_env = setup.env_factory(pixels=False, clips=None)
    with make_state_env() as env:
        state, _ = env.reset(seed=0)
    for part in settings.teacher_blind:
        check_int(f"Each of teacher_blind, on {task},", part, 0, len(state) - 1)
    weights = len(settings.teacher_bonus)
    check_int(f"The length of teacher_bonus, on {task},", weights, 0, len(state))
    if settings.teacher:
        load_teacher(settings, setup)  # refuses one that does not suit
    share = 0 if settings.teacher else settings.teacher_share
    teacher_steps = math.ceil(share * settings.env_steps)
    teacher = Stage(
        "teacher",
        lambda: Teacher(settings, setup, len(state), setup.actions.size),
        make_state_env,
        teacher_steps,
        episodes_per_round=4,
        episode_steps=settings.episode_steps,
        updates_per_step=settings.teacher_updates_per_step,
        batch_size=settings.teacher_batch,
        replay_rows=1_000_000,
        row_bytes=state.nbytes,
        eval_every=settings.eval_every,
    )
    student = Stage(
        "policy",
        lambda: make_student(settings, setup),
        setup.env_factory(state=True),
        settings.env_steps - teacher_steps,
        episodes_per_round=8,
        episode_steps=settings.episode_steps,
        updates_per_step=settings.student_updates_per_step,
        batch_size=settings.student_batch,
        replay_rows=settings.student_replay,
        row_bytes=state.nbytes + 3 * math.prod(size),
        transforms=setup.transforms(),
        eval_every=settings.eval_every,
    )
    return [stage for stage in (teacher, student) if stage.env_steps]


def make_student(settings: Settings, setup: Setup) -> Student:
    teacher = load_teacher(settings, setup)
    rehearses = settings.rehearse and isinstance(teacher, Weights)
    return (Rehearsal if rehearses else Student)(settings, setup, teacher)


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
