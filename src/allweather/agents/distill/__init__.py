"""`distill`: the quick way to a competent pixel policy. It trains on privileged state."""

import functools
from collections.abc import Iterator
from pathlib import Path

from allweather.agents.base import Agent, Setup, Stage
from allweather.agents.distill.settings import PRESETS, Settings
from allweather.agents.distill.student import Student, StudentPolicy
from allweather.agents.distill.teacher import Actor, Teacher
from allweather.core.errors import InputError
from allweather.core.weights import Weights
from allweather.envs.tasks import make, make_state_env
from allweather.rollout.policy import PolicySpec


def stages(settings: Settings, setup: Setup) -> Iterator[Stage]:
    """Yields the teacher's stage, unless one is reused, and then the student's."""
    spec = setup.spec
    assert spec.task is not None
    assert spec.scene is not None
    teacher_steps = 0 if settings.teacher else round(settings.teacher_share * settings.env_steps)
    if not settings.teacher:
        make_env = functools.partial(make_state_env, spec.task, spec.action_repeat)
        simulator = make_env().simulator
        yield Stage(
            "teacher",
            Teacher(settings, setup, len(simulator.state()), simulator.action_size),
            make_env,
            teacher_steps,
            episodes_per_round=4,
            episode_steps=settings.episode_steps,
            updates_per_step=settings.teacher_updates_per_step,
            batch_size=settings.teacher_batch,
            replay_rows=1_000_000,
        )
    if teacher_steps < settings.env_steps:
        weights = load_teacher(Path(settings.teacher or setup.folder), spec)
        teacher = Actor(**weights.config["actor"])
        weights.fill(teacher)
        yield Stage(
            "policy",
            Student(settings, setup, teacher),
            functools.partial(
                make,
                spec.task,
                setup.suite,
                spec.scene,
                spec.size,
                spec.action_repeat,
                split="train",
                state=True,
            ),
            settings.env_steps - teacher_steps,
            episodes_per_round=8,
            episode_steps=settings.episode_steps,
            updates_per_step=settings.student_updates_per_step,
            batch_size=settings.student_batch,
            replay_rows=settings.student_replay,
            provenance={"teacher": weights.provenance},
        )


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


DISTILL = Agent(PRESETS, stages, StudentPolicy.load)
