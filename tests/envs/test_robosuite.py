import h5py
import numpy as np
import pytest

import allweather as aw
from allweather.envs.make import find_task
from allweather.envs.mujoco.renderer import Renderer
from allweather.envs.registry import CAMERAS, ROBOTS
from allweather.envs.robosuite.scripts import LiftScript
from allweather.envs.robosuite.simulator import stock_env, stock_robosuite
from allweather.envs.task import EnvConfig
from allweather.rollout.policy import ScriptPolicy

pytestmark = pytest.mark.sims


def make_state_env(task, action_repeat=None):
    return find_task(task).make(EnvConfig(action_repeat=action_repeat, pixels=False))


def started(env, seed):
    env.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
    return env.reset()


@pytest.mark.parametrize(
    ("task", "robot"),
    [("Lift", "Panda"), ("Door", "Panda"), ("Lift", "UR5e")]
    + [pytest.param("Door", robot, marks=pytest.mark.slow) for robot in ROBOTS[1:]],
)
def test_steps_and_rewards_are_robosuites(task, robot):
    ours, theirs = make_state_env(f"robosuite-{task}@robot={robot}", 1), stock_env(task, robot)
    (state, _), _ = ours.reset(seed=5), started(theirs, 5)
    rng, rewards = np.random.default_rng(0), []
    for _ in range(36):
        if (task, robot) == ("Lift", "Panda"):  # through contact, to success
            action = ScriptPolicy(LiftScript()).step(state[None], None, [])[0][0].astype(float)
        else:
            action = rng.uniform(-1, 1, 7)
        state, reward, *_ = ours.step(action)
        rewards.append(theirs.step(action)[1])
        assert reward == pytest.approx(rewards[-1], abs=1e-6)
    error = np.abs(ours.physics.data.qpos - theirs.sim.data.qpos)
    assert error[:6].max() < 1e-6
    assert error.max() < 1e-3  # contacts magnify the rounding
    assert (rewards[-1] == 1) == ((task, robot) == ("Lift", "Panda"))


def test_exact_frames_are_robosuites_own_turned_upright():
    ours, theirs = aw.make("robosuite-door", render="exact"), stock_robosuite("Door")
    upside_down = started(theirs, 2)["agentview_image"]
    assert np.array_equal(ours.reset(seed=2)[0], upside_down[::-1])
    assert np.array_equal(started(theirs, 2)["agentview_image"], upside_down)
    theirs.close()


@pytest.mark.parametrize(("task", "steps"), [("robosuite-lift", 20), ("robosuite-door", 100)])
def test_the_script_succeeds_and_info_says_so(task, steps):
    env, script = make_state_env(task), ScriptPolicy(find_task(task).script)
    for seed in range(3):
        state, info = env.reset(seed=seed)
        assert info["success"] is False
        for _ in range(steps):
            state, reward, *_, info = env.step(script.step(state[None], None, [])[0][0])
            if reward == 2:
                break
        assert (reward, info["success"]) == (2, True)


def test_a_script_drives_the_collection_of_frames(tmp_path):
    options = {"frames": 2, "episode_steps": 16, "size": 16}
    with h5py.File(aw.collect("robosuite-lift", "script", tmp_path / "a.h5", **options)) as file:
        assert file["episodes/000000/rewards"][16] == 2  # the first episode has no noise


def test_an_agent_step_draws_once(monkeypatch):
    env, draws, draw = aw.make("robosuite-lift", "vdcs", size=32), [], Renderer._draw
    env.reset(seed=0)
    monkeypatch.setattr(Renderer, "_draw", lambda *args: draws.append(1) or draw(*args))
    env.step(np.zeros(7))
    assert len(draws) == 1
    assert env.unwrapped.max_agent_steps == 100


@pytest.mark.parametrize("camera", ["agentview", "frontview"])
def test_the_mask_is_what_changes_when_the_arm_and_the_cube_are_hidden(camera):
    env = aw.make("robosuite-lift", masks=True, camera=camera)
    frame, info = env.reset(seed=0)
    model = env.unwrapped.physics.model
    names = [model.body_id2name(body) for body in model.geom_bodyid]
    model.geom_group[[name.startswith(("robot0", "gripper0", "cube")) for name in names]] = 0
    changed = (env.unwrapped.render() != frame).any(-1)
    assert not (changed & ~info["mask"]).any()
    assert changed[info["mask"]].mean() > 0.98  # a few have the colour of what is behind them


def test_leaving_out_what_is_beside_the_view_changes_no_pixel(monkeypatch):
    env = aw.make("robosuite-door", size=(48, 80))
    frame, sim = env.reset(seed=0)[0], env.unwrapped.physics
    camera = sim.model.camera_name2id("agentview")
    from allweather.envs.mujoco import renderer

    assert renderer.out_of_view(sim.model._model, sim.data._data, camera, (48, 80)).any()
    monkeypatch.setattr(renderer, "out_of_view", lambda *_: [])
    assert np.array_equal(env.unwrapped.render(), frame)


@pytest.mark.slow
@pytest.mark.parametrize("robot", ROBOTS)
def test_every_robot_has_every_camera(robot):
    for camera in CAMERAS:
        info = aw.make("robosuite-lift", size=64, masks=True, robot=robot, camera=camera).reset()[1]
        assert 0 < info["mask"].mean() < 0.9, camera
