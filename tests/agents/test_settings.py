"""Settings are held to the bounds beside their types, and to no others."""

from dataclasses import dataclass, replace
from typing import Annotated

import pytest
from annotated_types import Le

import allweather as aw
from allweather.agents import Schedule, drqv2
from allweather.agents.registry import get_agent
from allweather.agents.samplers import SequenceSampler


@dataclass(frozen=True)
class Settings(Schedule):
    log_std_min: int = -10
    frame_rate: float = 30.0
    margin: Annotated[float, Le(0)] = -1.0


def test_a_users_setting_has_only_the_bounds_that_it_states():
    assert replace(Settings(), log_std_min=-20, frame_rate=60).frame_rate == 60
    for name, value in (("margin", 0.5), ("envs", 65)):
        with pytest.raises(aw.InputError, match=f"{name} must be"):
            Settings(**{name: value})


@pytest.mark.parametrize(
    ("agent", "name", "value"),
    [
        ("drqv2", "rate", 1.5),
        ("drqv2", "first_noise", float("nan")),
        ("drqv2", "kernels", ()),
        ("drqv2", "width", None),
        ("svea", "augmentation", "blur"),
        ("svea", "shift", -1),
        ("tdmpc2", "critics", 1),
        ("dreamerv3", "first_grey", 1.0),
        ("dreamerv3", "moments", 13),
        ("belief", "horizon", 1),
        ("ifactor", "stoch", (1, 1, 1, 0)),
        ("distill", "student_batch", 1),
        ("distill", "teacher_updates_per_step", 17),
    ],
)
def test_a_shipped_agents_setting_is_refused_by_name(agent, name, value):
    with pytest.raises(aw.InputError, match=name):
        replace(get_agent(agent).presets["default"], **{name: value})


def test_setting_the_window_keeps_the_sampler(build):
    learner = build("dreamerv3")
    learner.window = (2, 3)
    assert learner.window == (2, 3)
    assert learner.sampler == SequenceSampler(2, 3, latents=("h", "z"))


def test_a_users_tuple_is_still_one_in_a_loaded_policy(tmp_path):
    @dataclass(frozen=True)
    class Sized(drqv2.Settings):
        offsets: tuple[int, ...] = (-1, 2)

    aw.register_agent("sized", drqv2.DrQV2, {"default": Sized(**vars(drqv2.PRESETS["debug"]))})
    run = aw.train("sized", "toy-dot", tmp_path, env_steps=1, eval_every=0)
    assert aw.load_policy(run).net.settings.offsets == (-1, 2)
