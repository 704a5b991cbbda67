"""`distill`: the quick way to a competent pixel policy. It trains on privileged state."""

import math
from collections.abc import Callable
from pathlib import Path

from allweather.agents.base import Agent, Stage
from allweather.agents.distill.settings import PRESETS, Settings
from allweather.agents.distill.student import Rehearsal, Student, StudentPolicy
from allweather.agents.distill.teacher import Teacher
from allweather.agents.setup import Setup
from allweather.compute.weights import Weights
from allweather.core.errors import InputError, check_int
from allweather.envs.script import Script
from allweather.rollout.policy import PolicySpec


def stages(settings: Settings, setup: Setup) -> list[Stage]:
    """Lists the teacher's stage, unless one is reused, and then the student's."""
    spec, task, size = setup.spec, setup.spec.task, setup.spec.size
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
    check_int(
        f"The length of teacher_bonus, on {task},", len(settings.teacher_bonus), 0, len(state)
    )
    teacher_folder = Path(settings.teacher or setup.folder)
    load: Callable[[Path, PolicySpec], Weights | Script]
    load, learner = (load_student, Rehearsal) if settings.rehearse else (load_teacher, Student)
    if settings.teacher == "script" and not teacher_folder.exists():
        load, learner = lambda *_: setup.task.require_script(), Student
    if settings.teacher:
        load(teacher_folder, spec)
    teacher_steps = (
        0 if settings.teacher else math.ceil(settings.teacher_share * settings.env_steps)
    )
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
        lambda: learner(settings, setup, load(teacher_folder, spec)),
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


def load_teacher(path: Path, spec: PolicySpec) -> Weights:
    """Reads a teacher from its file or its run folder, and checks that it suits `spec`."""
    weights = Weights.load(path / "teacher.safetensors" if path.is_dir() else path, "teacher")
    task, repeat = weights.config["task"], weights.config["action_repeat"]
    if (task, repeat) != (spec.task, spec.action_repeat):
        raise InputError(
            f"The teacher in {path} is for {task} with action repeat {repeat}, not {spec.task} "
            f"with {spec.action_repeat}. Name another, or leave it out to train one."
        )
    return weights


def load_student(path: Path, spec: PolicySpec) -> Weights:
    """Reads a student from its file or its run folder, and checks that it was made for `spec`."""
    weights = Weights.load(path / "policy.safetensors" if path.is_dir() else path, "policy")
    own = weights.config["spec"] | {"size": tuple(weights.config["spec"]["size"])}
    for key in ("task", "scene", "size", "action_repeat"):
        if own[key] != getattr(spec, key):
            raise InputError(f"The policy in {path} has the {key} {own[key]}. Use the same.")
    return weights


DISTILL = Agent(PRESETS, stages, StudentPolicy.load)
