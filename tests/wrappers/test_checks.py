"""Frames that contradict their space, and axes that are not time."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_equal

import allweather as aw

H = W = 32
PICTURE = np.random.default_rng(0).integers(0, 256, (H, W, 3), np.uint8)


class Scripted(gym.Env):
    """Shows `show(t)` at step t, whatever its space says."""

    action_space = Discrete(2)

    def __init__(self, show, low=0, high=255, dtype=None):
        self.show, self.steps = show, 0
        self.observation_space = Box(low, high, show(0).shape, dtype or show(0).dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(0), {}

    def step(self, action):
        self.t += 1
        self.steps += 1
        return self.show(self.t), 0.0, False, False, {}


def run(env, steps=8):
    return np.array([env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(steps))])


def moving(t):
    return np.roll(PICTURE, t, axis=1)


@pytest.mark.parametrize(
    ("scale", "declared", "true"),
    [
        (lambda x: x / 255, (0, 255), (0, 1)),
        (lambda x: x / 255, (0, 255, np.uint8), (0, 1)),
        (lambda x: x / 127.5 - 1, (0, 255), (-1, 1)),
        (lambda x: x / 127.5 - 1, (0, 1), (-1, 1)),
        (lambda x: x / 255, (-1, 1), (0, 1)),
        (np.float32, (0, 1), (0, 255)),
        (np.uint8, (0, 1), (0, 255)),
    ],
)
def test_a_false_range_is_refused_at_once_and_the_named_fix_works(scale, declared, true):
    env = Scripted(lambda t: scale(moving(t)), *declared)
    with pytest.raises(aw.InputError, match="value_range="):
        aw.Corrupt(env, "haze").reset()
    right = scale(run(aw.Corrupt(Scripted(moving), "haze")))
    assert_allclose(run(aw.Corrupt(env, "haze", value_range=true)), right, atol=1e-6)


@pytest.mark.parametrize(
    ("show", "fix"),
    [
        (lambda t: moving(t) // 128, r"\(0, 1\) if it was scaled"),
        (lambda t: moving(t) / 255 * (t > 2), r"\(0, 1\) if it was scaled"),
        (lambda t: moving(t)[:9, :9] // 24, "grid of codes"),
        (lambda t: moving(t) * (np.nan if t == 7 else 1.0), "NaN"),
        (lambda t: moving(t) * (4.0 if t == 7 else 1.0), r"outside the range \[0, 255\]"),
    ],
)
def test_what_later_frames_show_is_refused(show, fix):
    with pytest.raises(aw.InputError, match=fix):
        run(aw.Corrupt(Scripted(show), "clean"))


@pytest.mark.parametrize(
    ("show", "low", "high"),
    [
        (lambda t: moving(t) * np.float32(t > 6), 0, 255),
        (lambda t: (moving(t) * ((t + 1) / 255)).astype(np.uint8), 0, 255),
        (lambda t: moving(t) // 64, 0, 255),
        (lambda t: (moving(t) // 3 + 160) / 127.5 - 1, -1, 1),
        (lambda t: moving(t) / 245 - 0.02, 0, 1),
    ],
    ids=["black start", "fade in", "night", "bright", "overshoot"],
)
def test_honest_frames_pass(show, low, high):
    assert_equal(run(aw.Corrupt(Scripted(show, low, high), "clean")), [show(t) for t in range(9)])


def test_batches_and_adapt_are_checked_too(tiny_adapter):
    vec = pytest.importorskip("stable_baselines3.common.vec_env")
    members = [lambda: Scripted(lambda t: PICTURE / 255)] * 2
    for env in (members[0](), gym.vector.SyncVectorEnv(members), vec.DummyVecEnv(members)):
        with pytest.raises(aw.InputError, match="value_range="):
            aw.Adapt(env, tiny_adapter).reset()


def test_a_missing_camera_is_named():
    env = gym.wrappers.TransformObservation(
        Scripted(moving), lambda obs: {}, Dict(top=Box(0, 255, (H, W, 3), np.uint8))
    )
    with pytest.raises(aw.InputError, match="'top' is in the observation space, but not"):
        aw.Corrupt(env).reset()


@pytest.mark.parametrize(
    "show",
    [
        lambda t: np.array([moving(t), moving(t)[::-1]]),
        lambda t: np.array([PICTURE, PICTURE[::-1]]),
        lambda t: np.dstack([moving(t), np.full((H, W), 255, np.uint8)]).transpose(2, 0, 1),
    ],
    ids=["stereo", "still", "alpha"],
)
def test_views_are_refused_at_construction(show):
    with pytest.raises(aw.InputError, match=r'layout="THW.*layout="VHW'):
        aw.Corrupt(Scripted(show))


def test_worlds_that_start_alike_are_refused_once_they_part():
    def show(t):
        worlds = np.full((3, H, W, 3), 50, np.uint8)
        for world, speed in zip(worlds, (1, -1, 0), strict=True):
            world[: 16 + speed * t] = 200 + t
        return worlds

    with pytest.raises(aw.InputError, match='layout="VHWC"'):
        run(aw.Corrupt(Scripted(show)))


def test_a_stack_of_the_environments_own_is_known_by_its_sliding():
    warm = Scripted(lambda t: np.array([moving(t + k) for k in range(3)]))
    newest = run(aw.Corrupt(warm))[:, -1]
    assert_equal(newest, aw.Stream("vdcs", 0)(np.array([moving(t) for t in range(11)]))[2:])


def test_a_padded_stack_or_a_stated_layout_takes_no_step():
    padded = Scripted(lambda t: np.array([moving(max(t - k, 0)) for k in (2, 1, 0)]))
    stereo = Scripted(lambda t: np.array([PICTURE, PICTURE[::-1]]))
    aw.Corrupt(padded)
    aw.Corrupt(stereo, layout="THWC")
    assert (padded.steps, stereo.steps, padded._np_random) == (0, 0, None)
