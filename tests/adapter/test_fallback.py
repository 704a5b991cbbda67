import gymnasium as gym
import numpy as np
import pytest

import allweather as aw
from allweather.adapter.backends.base import Traits


class Scripted(gym.Env):
    """Shows frames of the given grey levels."""

    action_space = gym.spaces.Discrete(1)
    observation_space = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def __init__(self, levels):
        self.levels = iter(levels)

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        return np.full((8, 8, 3), next(self.levels), np.uint8), 0.0, False, False, {}


class AddsOne:
    """Repairs by adding 1, and is as confident as the frame is bright."""

    traits = Traits(has_monitor=True)

    def step(self, frames, state, is_first, names):
        return {"restored": frames + 1, "confidence": frames[:, 0, 0, 0] / 100}, state


@pytest.mark.parametrize(
    ("fallback", "seen"),
    [
        (None, [11, 91, 21, 31, 41, 81, 11, 21]),
        ("pass", [10, 91, 20, 30, 40, 81, 10, 20]),
        ("hold", [11, 91, 91, 91, 41, 81, 81, 21]),
    ],
)
@pytest.mark.parametrize("threshold", [None, 0.5])
def test_fallbacks(fallback, seen, threshold):
    levels = [10, 90, 20, 30, 40, 80, 10, 20]
    adapter = aw.Adapter(AddsOne(), "test")
    env = aw.Adapt(Scripted(levels), adapter, fallback=fallback, threshold=threshold, max_hold=2)
    results = [env.reset(), *(env.step(0) for _ in range(6)), env.reset()]
    assert [result[0][0, 0, 0] for result in results] == seen
    assert [100 * result[-1]["confidence"] for result in results] == pytest.approx(levels)
    flags = [result[-1].get("fallback", False) for result in results]
    assert flags == [shown != level + 1 for shown, level in zip(seen, levels, strict=True)]


def test_a_fallback_needs_a_monitor():
    with pytest.raises(aw.InputError, match="gives no confidence"):
        aw.Adapt(Scripted([0]), aw.Adapter.load(np.flip), fallback="hold")
    with pytest.raises(aw.InputError, match="Unknown fallback"):
        aw.Adapt(Scripted([0]), aw.Adapter(AddsOne(), "test"), fallback="stop")


def fallbacks(levels, fallback="hold", **options):
    """Marks each frame that is a fallback with an x."""
    env = aw.Adapt(Scripted(levels), aw.Adapter(AddsOne(), "test"), fallback=fallback, **options)
    results = [env.reset(), *(env.step(0) for _ in levels[1:])]
    return "".join(".x"[result[-1]["fallback"]] for result in results)


@pytest.mark.parametrize("fallback", ["hold", "pass"])
def test_a_hovering_confidence_makes_no_stutter_unless_a_threshold_is_named(fallback):
    levels = [55, 45, 40, 48, 60, 35, 44, 52, 47]
    assert fallbacks(levels, fallback) == "........."
    assert fallbacks(levels, fallback, threshold=0.5) == ".xxx.xx.x"


def test_a_sudden_bad_frame_is_bridged_in_a_lasting_mild_fault_too():
    assert fallbacks([90, 90, 5, 90, 55, 45, 40, 5, 55]) == "..x....x."


def test_a_lasting_fault_is_held_only_at_its_start():
    assert fallbacks([90] + [10] * 8) == ".xxxxx..."


def test_a_flickering_confidence_runs_out_of_held_frames():
    # There is credit for ten, and every ten confident frames earn one more.
    assert fallbacks([90, 10] * 30) == ".x" * 11 + ".." * 9 + ".x" + ".." * 9
    assert fallbacks([90, 10] * 30, threshold=0.5) == ".x" * 30
    assert fallbacks(([90] * 10 + [10]) * 15).count("x") == 15
