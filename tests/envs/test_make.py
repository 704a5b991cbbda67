import pickle

import numpy as np
import pytest
from dm_control import suite
from gymnasium.utils.env_checker import check_env

import allweather as aw
from allweather.corruptions.suites import SUITES
from allweather.envs.make import task_name
from allweather.envs.registry import SIMULATORS

TASKS = [name for name, entry in SIMULATORS.items() if entry.family == "dm_control"]


def test_every_suite_task_is_registered():
    assert {task_name(f"{domain}_{task}") for domain, task in suite.ALL_TASKS} == set(TASKS)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped", "ignore:.*not having a spec")
@pytest.mark.parametrize("scene", ["full", "foreground"])
@pytest.mark.parametrize("name", ["vdcs", "storm", "color-hard+camera", "video-diverse+unseen"])
def test_check_env(name, scene):
    env = aw.make("cartpole-swingup", name, scene, masks=True)
    check_env(env)
    check_env(aw.Adapt(env, aw.Adapter.load("dmc")))


@pytest.mark.parametrize(("domain", "task"), [("walker", "walk"), ("finger", "turn_hard")])
def test_physics_and_rewards_are_dm_controls_under_any_suite(domain, task):
    stock = suite.load(domain, task, task_kwargs={"random": 7})
    env = aw.make(f"{domain}-{task}", "vdcs", "foreground")
    stock.reset()
    env.reset(seed=7)
    for action in np.random.default_rng(0).uniform(-1, 1, (30, *env.action_space.shape)):
        assert env.step(action)[1] == stock.step(action).reward + stock.step(action).reward
    assert np.array_equal(env.unwrapped.physics.data.qpos, stock.physics.data.qpos)


@pytest.mark.parametrize("task", ["walker-walk", "reacher-easy"])
def test_no_suite_changes_the_physics(task):
    def rewards(name):
        env = aw.make(task, name, size=32)
        actions = np.random.default_rng(0).uniform(-1, 1, (6, *env.action_space.shape))
        seen = []
        for seed in (3, None):
            env.reset(seed=seed)
            seen += [env.step(action)[1] for action in actions]
        return seen, env.unwrapped.physics.get_state().tolist()

    clean = rewards("clean")
    for name in [*SUITES, "video-hard+vdcs", "camera_shake+dropped_frames"]:
        assert rewards(name) == clean, name


@pytest.mark.parametrize("name", ["storm", "color-hard+camera"])
def test_a_pickled_environment_carries_on_alike(name):
    env = aw.make("reacher-easy", name)
    env.reset(seed=0)
    env.step(np.ones(2))
    twin = pickle.loads(pickle.dumps(env))
    np.testing.assert_equal(twin.step(np.ones(2)), env.step(np.ones(2)))
    np.testing.assert_equal(twin.reset(), env.reset())


def test_an_episode_is_truncated_after_1000_env_steps():
    env = aw.make("cartpole-balance", scene="foreground", action_repeat=300)
    env.reset(seed=0)
    assert [env.step([0.0])[2:4] for _ in range(4)] == [(False, False)] * 3 + [(False, True)]
    assert env.unwrapped.physics.time() == pytest.approx(10)


def test_actions_span_each_actuators_range():
    env = aw.make("quadruped-walk", scene="foreground")
    env.reset(seed=0)
    physics = env.unwrapped.physics
    for action, end in ((-1, 0), (1, 1)):
        env.step(np.full(12, action))
        assert physics.data.ctrl == pytest.approx(physics.model.actuator_ctrlrange[:, end])


def test_info_holds_the_clean_frame_and_the_corruption():
    obs, info = aw.make("cup-catch", "snow", size=(48, 64), masks=True).reset(seed=1)
    clean, plain = aw.make("ball_in_cup_catch", size=(48, 64)).reset(seed=1)
    assert obs.shape == (48, 64, 3)
    assert np.array_equal(info["clean"], clean)
    assert not np.array_equal(obs, clean)
    assert (info["mask"].shape, info["mask"].dtype) == ((48, 64), bool)
    assert (info["corruption"], plain) == ("snow", {"corruption": "clean", "severity": 0})


def test_episodes_after_one_seed_differ_and_repeat():
    def two_episodes():
        env = aw.make("walker-walk", "gaussian_noise", "foreground", masks=True)
        return [env.reset(seed=0), env.reset()]

    (first, first_info), (second, second_info) = two_episodes()
    assert not np.array_equal(first_info["clean"], second_info["clean"])
    assert not np.array_equal(first[:4], second[:4])  # rows of noise alone
    assert np.array_equal(two_episodes()[1][0], second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "walker-wlak"}, "Did you mean walker-walk"),
        ({"suite": "rian"}, "Did you mean rain"),
        ({"scene": "fg"}, "full, foreground"),
        ({"render": "quick"}, "fast, exact"),
        ({"size": 0}, "from 8 to 4096"),
        ({"size": (1, 2, 3)}, r"one side or \(H, W\)"),
        ({"action_repeat": 0}, "action_repeat"),
        ({"split": "val"}, "train, test"),
        ({"backgrounds": "clips"}, "replaces no background"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(aw.InputError, match=message):
        aw.make(**{"task": "walker-walk"} | options)


@pytest.mark.parametrize("action", [np.zeros(5), np.full(6, np.nan)])
def test_bad_actions(action):
    env = aw.make("walker-walk", scene="foreground")
    env.reset(seed=0)
    with pytest.raises(aw.InputError, match=r"shape \(6,\) with finite"):
        env.step(action)
