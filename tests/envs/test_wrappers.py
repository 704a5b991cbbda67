import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import allweather as aw

RGB = spaces.Box(0, 255, (40, 60, 3), np.uint8)


class Camera(gym.Env):
    """Someone else's environment, which hands out the same buffer at every step."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=RGB):
        self.observation_space = space
        self.buffer = np.full((40, 60, 3), 100, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.buffer, {"theirs": 1}

    def step(self, action):
        return self.buffer, 1.0, True, False, {"theirs": 2}


def test_corrupt_wraps_any_environment():
    env = aw.Corrupt(Camera(), suite="vdcs")
    first, info = env.reset(seed=3)
    second, reward, *_ = env.step(0)
    assert (env.observation_space, info["theirs"], reward) == (RGB, 1, 1)
    assert (env.unwrapped.buffer == 100).all()
    assert np.array_equal([first, second], aw.Stream("vdcs", 3)(np.stack([Camera().buffer] * 2)))


def test_the_final_frame_of_an_auto_reset_is_corrupted_too():
    envs = gym.vector.SyncVectorEnv(
        [lambda: aw.Corrupt(Camera(), "low_light")], autoreset_mode="SameStep"
    )
    envs.reset(seed=0)
    assert envs.step([0])[-1]["final_obs"][0].mean() < 60


@pytest.mark.parametrize(
    ("space", "fix"),
    [
        (spaces.Box(0, 255, (3, 40, 60), np.uint8), "transposes"),
        (spaces.Box(0, 255, (40, 60), np.uint8), "greys"),
        (spaces.Box(0, 255, (4, 40, 60, 3), np.uint8), "stacks"),
        (spaces.Box(0, 1, (40, 60, 3)), "scaled to floats"),
        (spaces.Dict({"camera": RGB}), "TransformObservation"),
        (spaces.Box(-1, 1, (4,)), "AddRenderObservation"),
    ],
)
def test_other_observations_are_refused_with_the_fix(space, fix):
    with pytest.raises(aw.InputError, match=fix):
        aw.Corrupt(Camera(space))


def test_adapt_repairs_each_frame():
    adapter = aw.Adapter.load("dmc")
    env = aw.make("walker-walk", "rain")
    adapted = aw.Adapt(env, adapter)
    assert adapted.observation_space == env.observation_space
    assert np.array_equal(adapted.reset(seed=0)[0], adapter(env.reset(seed=0)[0]))


def test_a_recorder_gets_what_the_agent_saw():
    corrupted = aw.make("walker-walk", "snow")
    for env in (corrupted, aw.Adapt(corrupted, aw.Adapter.load("dmc"))):
        env.reset(seed=0)
        assert np.array_equal(env.step(np.ones(6))[0], env.render())


def test_adapt_flags_another_task(caplog):
    aw.Adapt(aw.make("fish-swim"), aw.Adapter.load("dmc"))
    assert "not on fish-swim" in caplog.text
