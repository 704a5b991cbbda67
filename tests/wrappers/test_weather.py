"""Schedules that are shared or slowed, copies, and what `render` and an emulator show."""

import copy
import multiprocessing
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from numpy.testing import assert_equal

import allweather as aw

RGB = Box(0, 255, (16, 24, 3), np.uint8)
GREY = np.full(RGB.shape, 100, np.uint8)


def still(env):
    return TransformObservation(env, lambda obs: GREY, RGB)


def weather(rows):
    return [(info["corruption"], info["severity"]) for _, info in rows]


def test_cameras_share_the_weather_and_not_the_noise(film, play):
    room = TransformObservation(
        film(length=20), lambda _: {"a": GREY, "b": GREY}, Dict(a=RGB, b=RGB)
    )
    rows = play(aw.Corrupt(room, shared_weather=True))
    alone = weather(play(aw.Corrupt(film(length=20))))
    assert weather(rows)[0] == (
        {"a": alone[0][0], "b": alone[0][0]},
        dict.fromkeys("ab", alone[0][1]),
    )
    unseeded = play(aw.Corrupt(room, shared_weather=True), None)
    for names, severities in weather(rows + unseeded):
        assert (names["a"], severities["a"]) == (names["b"], severities["b"])
    assert len({names["a"] for names, _ in weather(rows)}) > 1
    noisy = play(aw.Corrupt(room, "gaussian_noise", shared_weather=True))
    assert all((obs["a"] != obs["b"]).any() for obs, _ in noisy)


def test_inside_a_frame_skip_the_schedule_keeps_the_agents_pace(film, play):
    inside = play(aw.Corrupt(still(film(length=40)), frame_skip=4))[:41]
    first, *later = weather(play(aw.Corrupt(film(length=10)))[:11])
    assert weather(inside) == [first, *(mode for mode in later for _ in range(4))]
    with pytest.raises(aw.InputError, match="frame_skip"):
        aw.Corrupt(film(), frame_skip=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize(("seed", "patterns"), [(None, 3), (0, 1)])
def test_copies_share_their_noise_only_under_a_seed(film, duplicate, used, seed, patterns):
    stream = aw.Stream("gaussian_noise", seed)
    env = aw.Corrupt(film(Box(0, 255, RGB.shape, np.uint8)), "gaussian_noise")
    if used:
        stream(GREY)
    if used or seed is not None:
        env.reset(seed=seed)
    streams, envs = ([x, duplicate(x), duplicate(x)] for x in (stream, env))
    assert len({one(GREY).tobytes() for one in streams}) == patterns
    assert len({one.reset()[1]["severity"] for one in envs}) == patterns


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_stream_has_its_own_noise():
    context, stream = multiprocessing.get_context("fork"), aw.Stream("gaussian_noise")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(stream(GREY)))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert (results.get() != stream(GREY)).any()


@pytest.mark.parametrize("suite", ["vdcs", "camera_shake", "dropped_frames", "clean"])
def test_render_shows_the_same_weather_on_another_picture(film, suite):
    def rendered(env, render):
        env.reset(seed=0)
        env.render()
        return [(env.step(0)[0], env.render() if render else None) for _ in range(12)]

    def upended():
        return aw.Corrupt(TransformObservation(film(length=20), np.flipud, RGB), suite)

    watched = rendered(upended(), True)
    assert_equal(
        [p for _, p in watched], [o for o, _ in rendered(aw.Corrupt(film(length=20), suite), False)]
    )
    assert_equal([o for o, _ in watched], [o for o, _ in rendered(upended(), False)])


def test_render_keeps_its_own_size(film):
    space = Box(0, 255, (8, 12, 3), np.uint8)
    small = [lambda: TransformObservation(film(), lambda obs: obs[::2, ::2], space)] * 2
    envs = aw.Corrupt(gym.vector.SyncVectorEnv(small), "low_light")
    envs.reset(seed=0)
    for picture, clean in zip(envs.render(), envs.env.render(), strict=True):
        assert picture.shape == clean.shape
        assert picture.mean() < 0.7 * clean.mean()


def test_without_a_mask_render_shows_the_swapped_observation(film):
    env = aw.Corrupt(still(film()), "video-hard", mask=np.zeros((16, 24), bool))
    assert_equal(env.reset(seed=0)[0], env.render())


def test_a_wrapper_that_reads_the_emulator_sees_the_corruption(film):
    class Ale:
        def getScreenDims(self):
            return 16, 24

        def getScreenRGB(self, out=None):
            return GREY if out is None else np.copyto(out, GREY)

        def getScreenGrayscale(self, out):
            out[:] = 99

    def read(suite):
        base = film()
        base.ale, rgb, grey = Ale(), np.empty_like(GREY), np.empty((16, 24), np.uint8)
        obs = aw.Corrupt(FrameStackObservation(still(base), 2), suite).reset(seed=0)[0][-1]
        base.ale.getScreenRGB(rgb)
        base.ale.getScreenGrayscale(grey)
        assert_equal([rgb, base.ale.getScreenRGB()], [obs, GREY])
        return obs, grey

    assert (read("clean")[1] == 99).all()
    obs, grey = read("low_light")
    assert np.abs(grey - obs @ [0.299, 0.587, 0.114]).max() <= 0.501


@pytest.mark.parametrize("grey", [True, False])
def test_inside_atari_preprocessing(grey):
    pytest.importorskip("cv2")
    gym.register_envs(pytest.importorskip("ale_py"))

    def frames(wrap):
        env = wrap(gym.make("ALE/Pong-v5", frameskip=1))
        env = gym.wrappers.AtariPreprocessing(env, grayscale_obs=grey)
        return np.array([env.reset(seed=0)[0], *(env.step(2)[0] for _ in range(20))])

    def used_before(env):
        aw.Corrupt(env, "low_light").reset(seed=1)
        return env

    plain = frames(lambda env: env)
    assert_equal(frames(lambda env: aw.Corrupt(env, "clean")), plain)
    assert_equal(frames(used_before), plain)
    dark = frames(lambda env: aw.Corrupt(env, "low_light", frame_skip=4))
    assert all(a.mean() < 0.7 * b.mean() for a, b in zip(dark, plain, strict=True))
