"""Axes, value ranges and stacks."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from numpy.testing import assert_allclose, assert_equal

import allweather as aw
from allweather.wrappers.layout import Layout

H, W = 16, 24


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def converted(env, convert, low=0, high=255):
    example = convert(env.observation_space.sample())
    return TransformObservation(env, convert, Box(low, high, example.shape, example.dtype))


def frames(rows):
    return np.array([obs for obs, _ in rows])


@pytest.mark.parametrize(
    ("shape", "stack", "axes"),
    [
        ((H, W), 1, "HW"),
        ((H, W, 1), 1, "HWC"),
        ((1, H, W), 1, "CHW"),
        ((3, H, W), 1, "CHW"),
        ((3, H, W), 3, "THW"),
        ((H, W, 3), 3, "HWT"),
        ((4, H, W), 1, "THW"),
        ((H, W, 3, 3), 1, "HWCT"),
        ((2, H, W), 1, "THW"),
        ((9, H, W), 3, "(TC)HW"),
        ((H, W, 12), 4, "HW(TC)"),
        ((4, H, W, 3), 1, "THWC"),
        ((4, H, W, 1), 1, "THWC"),
        ((3, 3, H, W), 1, "TCHW"),
    ],
)
def test_inferred_axes(shape, stack, axes):
    layout = Layout.of(pixels(*shape), stack=stack)
    assert (layout.axes, layout.size) == (axes, (H, W))


@pytest.mark.parametrize(
    ("space", "options", "fix"),
    [
        (pixels(9, H, W), {}, r'"THW" for 9 grey frames, or layout="\(TC\)HW" for 3 RGB'),
        (pixels(H, W, 4), {}, 'layout="HWT".*"HWC" for RGB with alpha'),
        (pixels(H, W, 3), {"layout": "CHW"}, "does not describe"),
        (pixels(H, W, 3), {"layout": "HHW"}, "does not describe"),
        (pixels(8, H, W), {"layout": "(TC)HW"}, "does not describe"),
        (pixels(4, 4, 3), {"layout": "HWC"}, "from 8"),
        (Box(-np.inf, np.inf, (H, W, 3)), {}, "value_range="),
        (Box(0, 10, (H, W), np.uint8), {}, "value_range="),
        (Box(0, 1, (H, W, 3)), {"value_range": (1, 0)}, "low to high"),
        (Box(0, 1, (H, W, 3)), {"value_range": 255}, "low to high"),
    ],
)
def test_what_is_unclear_is_refused_with_the_fix(film, space, options, fix):
    with pytest.raises(aw.InputError, match=fix):
        aw.Corrupt(film(space), **options)


def test_an_observation_outside_its_space(film):
    env = TransformObservation(film(), lambda obs: obs[1:], pixels(H, W, 3))
    with pytest.raises(aw.InputError, match=r"promises.*\(15, 24, 3\)"):
        aw.Corrupt(env).reset()


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (pixels(H, W), {}),
        (Box(0, 1, (3, H, W)), {}),
        (Box(-1, 1, (1, H, W), np.float64), {}),
        (Box(0, 255, (4, H, W, 3), np.float16), {"layout": "THWC"}),
        (Box(0, 255, (H, W, 3), np.int64), {}),
        (Box(0, 1, (H, W, 6)), {"layout": "HW(TC)"}),
        (Box(-np.inf, np.inf, (H, W, 3)), {"value_range": (-3, 3)}),
    ],
)
def test_clean_is_bit_for_bit_and_rain_stays_in_the_space(film, play, space, options):
    clean = frames(play(film(space)))
    assert frames(play(aw.Corrupt(film(space), "clean", **options))).tobytes() == clean.tobytes()
    wet = frames(play(aw.Corrupt(film(space), "rain", **options)))
    assert all(obs in space for obs in wet)
    assert wet.dtype == clean.dtype
    assert (wet != clean).any()


@pytest.mark.parametrize(
    ("convert", "low", "high", "options"),
    [
        (lambda obs: obs.transpose(2, 0, 1), 0, 255, {}),
        (lambda obs: obs.transpose(1, 2, 0), 0, 255, {"layout": "WCH"}),
        (lambda obs: obs.astype(np.float32), 0, 255, {}),
        (lambda obs: obs.transpose(2, 0, 1) / 255, 0, 1, {}),
        (lambda obs: obs / 127.5 - 1, -1, 1, {}),
        (lambda obs: obs / 255 - 0.5, -0.5, 0.5, {"value_range": (-0.5, 0.5)}),
    ],
)
def test_converting_and_corrupting_commute(film, play, convert, low, high, options):
    before = aw.Corrupt(converted(film(), convert, low, high), **options)
    after = converted(aw.Corrupt(film()), convert, low, high)
    assert_allclose(frames(play(before)), frames(play(after)), atol=1e-9)


@pytest.mark.parametrize("shape", [(H, W), (H, W, 1), (1, H, W)])
def test_grey_is_corrupted_as_rgb_and_comes_back_as_luma(film, shape):
    env = aw.Corrupt(film(pixels(*shape)), "haze")
    obs = env.reset(seed=0)[0]
    rgb = aw.Stream("haze", 0)(env.unwrapped.obs.reshape(H, W, 1).repeat(3, -1))
    assert_allclose(obs.reshape(H, W), rgb @ [0.299, 0.587, 0.114], atol=0.501)


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize(
    ("space", "join"),
    [
        (pixels(H, W, 3), False),
        (pixels(H, W), False),
        (pixels(H, W, 1), False),
        (pixels(3, H, W), True),
        (Box(-1, 1, (3, H, W)), False),
        (Box(90, 90, (H, W, 3), np.uint8), False),  # a scene in which nothing moves
    ],
)
def test_a_stack_equals_stacking_after_corrupting(film, play, space, join, padding):
    def source():
        env = film(space, length=6)
        return (
            TransformObservation(env, np.copy, pixels(H, W, 3)) if space.high.max() == 90 else env
        )

    def stack(env):
        env = FrameStackObservation(env, 3, padding_type=padding)
        return converted(env, np.concatenate) if join else env

    assert_equal(play(aw.Corrupt(stack(source()))), play(stack(aw.Corrupt(source()))))


class Pick(gym.Wrapper):
    """Stacks the frames of `ages` steps ago, and takes `repeat` steps at a time."""

    def __init__(self, env, ages, repeat):
        super().__init__(env)
        self.ages, self.repeat = ages, repeat
        self.observation_space = pixels(len(ages), H, W, 3)

    def reset(self, **options):
        self.past = [self.env.reset(**options)[0]] * 9
        return self._stack(), {}

    def step(self, action):
        steps = [self.env.step(action) for _ in range(self.repeat)]
        self.past += [step[0] for step in steps]
        return self._stack(), *steps[-1][1:4], {}

    def _stack(self):
        return np.array([self.past[-1 - age] for age in self.ages])


@pytest.mark.parametrize(
    ("ages", "repeat"),
    [((3, 2, 1, 0), 2), ((1, 0), 2), ((4, 2, 0), 1), ((0, 1, 2), 1)],
    ids=["by two", "no overlap", "skipping", "newest first"],
)
def test_stacks_that_do_not_slide_by_one(film, play, ages, repeat):
    outside = aw.Corrupt(Pick(film(length=12), ages, repeat))
    inside = Pick(aw.Corrupt(film(length=12)), ages, repeat)
    assert_equal(frames(play(outside)), frames(play(inside)))


def test_a_stack_of_three_states_does_not_make_rgb_three_grey_frames(film):
    states = FrameStackObservation(film(Box(-1, 1, (5,))), 3)
    picture = film().reset(seed=0)[0]
    env = aw.Corrupt(TransformObservation(states, lambda obs: picture, pixels(H, W, 3)), "haze")
    assert_equal(env.reset(seed=0)[0], aw.Stream("haze", 0)(picture))


def test_a_stack_takes_the_mask_of_its_newest_frame(film, play):
    outside = aw.Corrupt(FrameStackObservation(film(masks=True), 3), "video-hard")
    inside = FrameStackObservation(aw.Corrupt(film(masks=True), "video-hard"), 3)
    assert_equal(play(outside), play(inside))


def test_adapt_leaves_padding_and_repairs_each_frame_once(film, play, tiny_adapter):
    outside = aw.Adapt(FrameStackObservation(film(), 3, padding_type="zero"), tiny_adapter)
    inside = FrameStackObservation(aw.Adapt(film(), tiny_adapter), 3, padding_type="zero")
    assert_equal(play(outside), play(inside))
