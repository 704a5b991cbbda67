"""The settings of `distill`."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Interval

from allweather.agents.base import AgentSettings
from allweather.core.bounds import Count, Natural, Share
from allweather.core.errors import InputError

BatchSize = Annotated[int, Ge(2)]
UpdateRatio = Annotated[float, Interval(ge=0, le=16)]


@dataclass(frozen=True)
class Settings(AgentSettings):
    """A teacher that sees the true state, then a student that copies it from pixels.

    Attributes:
        env_steps: The budget of teacher and student together.
        teacher: A teacher to reuse, as a run folder or its file, or `script` for the written one of
            a robosuite task. The student then has the whole budget.
        rehearse: The teacher is a trained student, which goes on to copy itself under `jitter`.
        teacher_share: The teacher's share of the budget. At 1 no student is trained.
        teacher_width: Units in each hidden layer of the actor and the critics.
        teacher_rate: The teacher's learning rate.
        teacher_discount: The discount for each agent step.
        teacher_n_step: Rewards in a critic target.
        teacher_state_noise: Noise on the actor's input in training, in deviations of the state.
        teacher_standardise: Scales each part of the state by its running mean and deviation.
        teacher_pessimistic: A critic target takes the lower of two values, rather than their mean.
        teacher_blind: Parts of the state, by number, that only the critics see. Name those that
            no frame shows, such as the height of a body that the camera follows.
        teacher_sees_until: The share of its budget at which those parts have faded from the
            actor's sight, which is whole for half as long. It finds a gait sooner with them.
        teacher_mirror: Parts of the state that change sign together between two poses that look and
            behave alike, such as the ends of a spinner. The teacher learns to act alike in both.
        teacher_bonus: Weights on the first parts of the state. Their sum is added to the teacher's
            reward, and fades to nothing over its budget. It leads the way where rewards are rare.
        teacher_batch: Transitions in an update.
        teacher_updates_per_step: Updates for each agent step.
        stack: Frames that the student looks at.
        jitter: How much the student's frames are shifted (in pixels), tinted and speckled in
            training, so that it bears small errors in them.
        student_rate: The student's peak learning rate.
        student_batch: Stacks in an update.
        student_updates_per_step: Updates for each agent step.
        student_replay: Frames that the student's replay holds, at 21 kB each for 84 px.
        episode_steps: Where training episodes are cut off, in agent steps.
        eval_every: Env steps between evaluations on 10 such episodes, or 0 for none.
    """

    env_steps: Count = 600_000
    teacher: str | None = None
    rehearse: bool = False
    teacher_share: Share = 0.6
    teacher_width: Count = 256
    teacher_rate: Share = 1e-3
    teacher_discount: Share = 0.98
    teacher_n_step: Count = 3
    teacher_state_noise: Share = 0.05
    teacher_batch: BatchSize = 256
    teacher_updates_per_step: UpdateRatio = 0.5
    stack: Count = 3
    jitter: Share = 0.0
    student_rate: Share = 3e-3
    student_batch: BatchSize = 128
    student_updates_per_step: UpdateRatio = 0.06
    student_replay: Count = 80_000
    episode_steps: Count = 250
    eval_every: Natural = 0
    teacher_standardise: bool = False
    teacher_pessimistic: bool = True
    teacher_blind: tuple[Natural, ...] = ()
    teacher_sees_until: Share = 0.0
    teacher_bonus: tuple[Annotated[float, Interval(ge=-100, le=100)], ...] = ()
    teacher_mirror: tuple[Natural, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher is not None:
            object.__setattr__(self, "teacher", str(self.teacher))
        if self.rehearse and not (self.teacher and self.jitter):
            raise InputError("To rehearse, name a trained student as the teacher, and set jitter.")
        if self.teacher is None and self.teacher_share == 0:
            raise InputError("With teacher_share 0, name a teacher to reuse.")


PRESETS = {
    "default": Settings(),
    "debug": Settings(
        env_steps=1200,
        teacher_share=0.5,
        teacher_width=32,
        teacher_batch=32,
        teacher_updates_per_step=0.2,
        student_batch=8,
        episode_steps=15,
    ),
}
