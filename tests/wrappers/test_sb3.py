"""Stable-Baselines3's VecEnv. Wrapping the batch must equal wrapping each member."""

import copy
import pickle
import sys

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_equal

import allweather as aw

sb3 = pytest.importorskip("stable_baselines3")
vec = pytest.importorskip("stable_baselines3.common.vec_env")
checker = pytest.importorskip("stable_baselines3.common.env_checker")


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def run(venv):
    venv.seed(3)
    return [copy.deepcopy(venv.reset())] + [
        copy.deepcopy(venv.step(np.zeros(2, int))) for _ in range(8)
    ]


@pytest.mark.parametrize(
    ("space", "stack"),
    [
        (pixels(16, 24, 3), 0),
        (pixels(16, 24, 3), 2),
        (pixels(16, 24, 1), 3),
        (pixels(16, 24, 1), 4),
        (pixels(3, 16, 24), 3),
        (spaces.Dict(a=pixels(16, 24, 3), b=pixels(16, 24, 1), c=spaces.Box(-1, 1, (2,))), 3),
    ],
)
def test_corrupting_the_batch_equals_corrupting_each_member(film, space, stack):
    def build(make):
        venv = vec.DummyVecEnv([make] * 2)
        return vec.VecFrameStack(venv, stack) if stack else venv

    batch, members = aw.Corrupt(build(lambda: film(space))), build(lambda: aw.Corrupt(film(space)))
    rows = run(batch)
    assert isinstance(batch, vec.VecEnvWrapper)
    assert_equal(rows, run(members))
    assert_equal(batch.reset_infos, members.unwrapped.reset_infos)
    assert any("terminal_observation" in row[3][0] for row in rows[1:])
    assert "corruption" not in batch.unwrapped.reset_infos[0]


def test_an_earlier_seed_and_the_masks_of_resets_get_through_other_wrappers(film):
    def wrap(env, between=lambda env: env):
        return aw.Corrupt(between(aw.Corrupt(env, "video-hard")), "camera_shake")

    inner = vec.DummyVecEnv([lambda: film(masks=True)] * 2)
    members = vec.DummyVecEnv([lambda: wrap(film(masks=True))] * 2)
    inner.seed(3)
    batch = wrap(inner, vec.VecCheckNan)
    assert_equal(batch.reset(), run(members)[0])
    assert_equal(run(batch), run(members))
    assert batch.reset_infos[0]["corruption"] == "video-hard+camera_shake"


def test_it_renders_what_was_seen_and_pickles(film):
    venv = aw.Corrupt(vec.DummyVecEnv([film] * 2))
    assert_equal(np.concatenate(venv.reset()), venv.render())
    assert_equal(pickle.loads(pickle.dumps(venv)).step([0, 0]), venv.step([0, 0]))


def test_ppo_and_the_checker_accept_the_wrappers(film, tiny_adapter):
    def make():
        return film(pixels(36, 36, 3))

    checker.check_env(aw.Adapt(aw.Corrupt(make()), tiny_adapter))
    venv = aw.Adapt(aw.Corrupt(vec.DummyVecEnv([make] * 2), "low_light@1"), tiny_adapter)
    model = sb3.PPO("CnnPolicy", venv, n_steps=4, batch_size=8, n_epochs=1, seed=0, device="cpu")
    first = model.get_env().reset()
    assert model.learn(8).num_timesteps == 8
    venv.seed(0)
    assert_equal(first, venv.reset().transpose(0, 3, 1, 2))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_give_the_same_frames_and_a_dead_one_raises(film):
    workers = vec.SubprocVecEnv([lambda: aw.Corrupt(film(), "haze")] * 2, start_method="fork")
    try:
        members = vec.DummyVecEnv([lambda: aw.Corrupt(aw.Corrupt(film(), "haze"))] * 2)
        venv = aw.Corrupt(workers)
        assert_equal(run(venv), run(members))
    finally:
        for process in workers.processes:
            process.kill()
            process.join()
    with pytest.raises((EOFError, ConnectionError)):
        venv.step(np.zeros(2, int))
