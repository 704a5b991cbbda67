import sys

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_equal

import allweather as aw
from allweather.envs.registry import SIMULATORS

ID = "allweather/cartpole-swingup-v0"

LIGHT = f"""
import os, sys
before = dict(os.environ)
import allweather
assert dict(os.environ) == before and not {{"gymnasium", "numpy"}} & set(sys.modules)
import gymnasium
assert "{ID}" in gymnasium.registry and not {{"torch", "mujoco"}} & set(sys.modules)
"""

NO_IMPORT = f"""
import sys
import gymnasium as gym
import numpy as np

if __name__ == "__main__":
    frames = []
    for mode, options in (("async", {{"context": "fork"}}), ("sync", {{}})):
        envs = gym.make_vec("allweather:{ID}", 2, mode, options, suite="vdcs", size=32)
        frames.append(envs.reset(seed=1)[0])
        envs.close()
    assert frames[0].shape == (2, 32, 32, 3) and np.array_equal(*frames)
    assert "stable_baselines3" not in sys.modules
"""


def test_every_task_has_an_id():
    assert {f"allweather/{task}-v0" for task in SIMULATORS} <= set(gym.registry)


def test_importing_stays_light(python):
    result = python(LIGHT)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_make_vec_with_no_import(python):
    result = python(NO_IMPORT)
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_an_id_gives_what_make_does_and_its_spec_rebuilds_it():
    env = gym.make(ID, suite="vdcs", size=32, render_mode="rgb_array")
    expected = aw.make("cartpole-swingup", "vdcs", size=32).reset(seed=2)
    for same in (env, gym.make(env.spec), gym.make(EnvSpec.from_json(env.spec.to_json()))):
        assert_equal(same.reset(seed=2), expected)
        assert_equal(same.render(), expected[0])
    assert gym.make(env.spec, suite="rain").reset()[1]["corruption"] == "rain"
    check_env(env)


def test_a_spec_rebuilds_the_users_wrappers_once(tiny_adapter):
    env = aw.Adapt(aw.Corrupt(gym.make(ID, suite="haze", size=32), "rain"), tiny_adapter)
    obs, info = gym.make(env.spec).reset(seed=2)
    assert_equal(obs, env.reset(seed=2)[0])
    assert info["corruption"] == "haze+rain"


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_render_modes():
    env = gym.make(ID, suite="rain", size=32, render_mode="rgb_array_list")
    assert_equal([env.reset(seed=0)[0]], env.render())
    with pytest.raises(aw.InputError, match="rgb_array"):
        gym.make(ID, render_mode="depth_array")
