import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import allweather as aw
from allweather.envs import toy


def test_it_needs_no_gl(python):
    result = python(
        "import sys, allweather as aw\n"
        "aw.evaluate('toy-dot', 'random', episodes=1, video=False)\n"
        "assert not {'mujoco', 'OpenGL', 'dm_control'} & set(sys.modules)\n"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("suite", ["clean", "vdcs", "color-hard", "video-hard", "video-diverse"])
def test_each_kind_of_suite(suite):
    env = gym.make("allweather/toy-dot-v0", suite=suite)
    check_env(env, skip_render_check=True)
    frame, clean = env.reset(seed=1)[0], aw.make("toy-dot").reset(seed=1)[0]
    assert frame.shape == (32, 32, 3)
    assert (frame == clean).all() == (suite == "clean")
    assert [env.step(np.zeros(2))[3] for _ in range(50)] == [False] * 49 + [True]


def test_the_dynamics_and_the_reward():
    dot, velocities = toy.ToyDot(), []
    for _ in range(2000):
        dot.position, dot.velocity, dot.goal = np.array([[0, 0.99], [0.1, 0.1], [0.53, 1]])
        reward, terminated = dot.step(np.array([-1, 1]))
        velocities.append(dot.velocity[0])
    assert (np.mean(velocities), np.std(velocities)) == pytest.approx((0.03, 0.005), abs=4e-4)
    assert dot.state().tolist() == pytest.approx([velocities[-1], 1, velocities[-1], 0, 0.53, 1])
    assert reward == pytest.approx(math.exp(-((0.53 - velocities[-1]) ** 2) / 0.25))
    assert not terminated


@pytest.mark.parametrize("side", [32, 64])
def test_the_dot_is_drawn_where_it_is(side):
    dot = toy.ToyDot((side, side))
    dot.position, dot.goal = np.array([[0.51, -0.23], [-0.6, 0.6]])
    frame, mask = dot.draw_foreground()
    red = frame[:, side // 2 :, 0] / 255
    assert red.sum() == pytest.approx(math.pi * (3 * side / 32) ** 2, rel=0.03)
    centre = [(red * index).sum() / red.sum() + 0.5 for index in np.indices(red.shape)]
    assert centre == pytest.approx([0.77 * side / 2, 0.51 * side / 2], abs=0.05)
    assert not frame[~mask].any()


def test_discs_ignore_the_action_and_differ_by_episode_and_split():
    def discs(seed, action, split="test"):
        env = aw.make("toy-dot", "video-diverse", state=True, masks=True, split=split)
        env.reset(seed=seed)
        frames, *_, infos = zip(*(env.step(np.full(2, action)) for _ in range(50)), strict=True)
        x, y = (16 * (infos[-1]["distractor"][0] + 1)).astype(int).clip(0, 31)
        assert infos[-1]["mask"][y, x] or len(set(frames[-1][y, x])) == 1
        return np.stack([info["distractor"] for info in infos])

    path = discs(0, 1)
    assert np.abs(path).max() <= 1
    assert (np.diff(np.sign(np.diff(path, axis=0)), axis=0) != 0).any()
    assert np.array_equal(path, discs(0, -1))
    assert not np.allclose(path, discs(1, 1))
    assert not np.allclose(path, discs(0, 1, "train"))


def test_the_anchors():
    dot, rng = toy.ToyDot(), np.random.default_rng(0)

    def play(seed, act):
        dot.reset(seed)
        return sum(dot.step(act(*np.split(dot.state(), 3)))[0] for _ in range(dot.max_env_steps))

    def guess(*state):
        return rng.uniform(-1, 1, 2)

    def control(position, velocity, goal):
        return (18 * (goal - position) - 25 * velocity).clip(-1, 1)

    anchors = [np.mean([play(seed, act) for seed in range(400)]) for act in (guess, control)]
    assert anchors == pytest.approx((8, 47), abs=0.5)
    assert [*map(toy.normalise, anchors)] == pytest.approx((0, 1), abs=1e-6)
    assert toy.normalise(sum(anchors) / 2) == pytest.approx(0.5)
