"""The check before a run, and what a user's environment may do."""

import itertools
import logging
import random
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

import allweather as aw
from allweather.core.seeds import episode_seed


def returns(result, suite="clean"):
    return list(result.score(suite).returns)


def always_top(env, seed):
    """A plain loop."""
    env.reset(seed=seed)
    return sum(env.step(0)[1] for _ in range(6))


def batched(function):
    def policy(frame):
        return function(frame)

    policy.batched = True
    return policy


def test_it_says_which_entries_are_cameras(lamp, score, caplog):
    space = gym.spaces.Dict(front=lamp.observation_space, joints=gym.spaces.Box(0, 1, (3,)))

    def make():
        return gym.wrappers.TransformObservation(
            lamp(), lambda frame: {"front": frame, "joints": np.zeros(3, np.float32)}, space
        )

    with caplog.at_level(logging.INFO):
        score(make, lambda obs: 0)
    assert ": front (16x16, HWC)." in caplog.text


def test_instances_on_one_simulator_run_one_at_a_time(lamp, score):
    world = {}

    class Shared(lamp):
        place = property(lambda _: world["place"], lambda _, place: world.update(place=place))

    class Single(lamp):
        def __init__(self):
            assert not world.get("open"), "one emulator to a process"
            world["open"] = True

        def close(self):
            world["open"] = False

    one = lamp()
    for make in (Shared, Single, lambda: one):
        assert returns(score(make, batched(lamp.look))) == [6] * 4


def test_an_environment_that_was_closed_is_not_played_again(lamp, score):
    env = type("Closing", (lamp,), {"close": lambda self: None})()
    with pytest.raises(aw.InputError, match="Build a new instance"):
        score(lambda: env)


def test_starts_that_follow_a_count_of_resets_are_each_met(lamp, score):
    class Listed(lamp):
        def __init__(self):
            self.starts = itertools.count(100)

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(self.starts))

    expected = [always_top(lamp(), start) for start in range(100, 106)]
    assert len(set(expected)) > 1
    assert returns(score(Listed, lambda frame: 0, episodes=6)) == expected


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (random.seed, lambda: random.getrandbits(1)),
        (np.random.seed, lambda: np.random.randint(2)),  # noqa: NPY002
        (torch.manual_seed, lambda: int(torch.randint(2, ()))),
    ],
)
def test_global_generators_are_seeded_for_each_episode_and_put_back(lamp, score, seed, draw):
    make = type("Global", (lamp,), {"draw": lambda self: draw()})
    expected = []
    for number in range(4):
        seed(episode_seed(0, "evaluate", number))
        expected.append(always_top(make(), None))
    seed(5)
    undisturbed = [draw() for _ in range(30)]
    seed(5)
    result = score(make, batched(lambda frame: 0 * draw()), suites=["rain"])
    assert returns(result) == returns(result, "rain") == expected
    assert [draw() for _ in range(30)] == undisturbed


def test_an_environment_that_no_seed_fixes_needs_the_users_word(lamp, score):
    rng = np.random.default_rng(0)
    make = type("Loose", (lamp,), {"draw": lambda self: int(rng.integers(2))})
    with pytest.raises(aw.InputError, match=r"one seed .* differ.*--unseeded"):
        score(make)
    result = score(make, unseeded=True)
    assert returns(result) == [6] * 4
    assert "do not pair up" in result.about["warnings"][0]


def test_one_start_under_every_seed_is_told_in_the_report(lamp, score):
    make = type("Fixed", (lamp,), {"draw": lambda self: self.t % 2})
    assert "same start under every seed" in score(make).about["warnings"][0]


@pytest.mark.parametrize(
    ("told", "at_end", "once"),
    [
        (lambda t: {"is_success": {"task": False, "grasp": True}}, False, False),
        (lambda t: {"is_success": [False]}, False, False),
        (lambda t: {"success": torch.tensor([t == 6])}, True, True),
        (lambda t: {"success": float(t == 3)}, False, True),
        (lambda t: {"is_success": None, "success": 1 if t == 6 else np.nan}, True, True),
        (lambda t: {"success": np.nan}, None, None),
        (lambda t: {"success": "False"}, None, None),
        (lambda t: {"success": 0.4}, None, None),
        (lambda t: {"success": np.array([True, False])}, None, None),
        (lambda t: None, None, None),
    ],
)
def test_only_a_true_scalar_is_a_success(lamp, score, told, at_end, once):
    make = type("Telling", (lamp,), {"tell": lambda self: told(self.t)})
    if at_end is None:
        assert score(make, episodes=1).rows[0]["success"] is None
        with pytest.raises(aw.InputError, match="success"):
            score(make, metric="success")
    else:
        result = score(make, episodes=1, metric="success_once")
        assert (result.rows[0]["success"], result.score("clean").mean.value) == (at_end, once)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, r, te, tr, i: (o, np.ones(2), te, tr, i), "one number a step"),
        (lambda o, r, te, tr, i: (o, 1e308, te, tr, i), "cannot be scored"),
        (lambda o, r, te, tr, i: (o, r, [te, te], tr, i), "one bool"),
        (lambda o, r, te, tr, i: (o, r, te, tr, np.ones(2)), "dict"),
        (lambda o, r, te, tr, i: (o, r, te, i), "old gym"),
        (lambda *result: sys.exit(), "did not finish"),
    ],
)
def test_a_step_that_cannot_be_scored_is_refused(lamp, score, change, message):
    make = type("Odd", (lamp,), {"step": lambda self, action: change(*lamp.step(self, action))})
    with pytest.raises(aw.InputError, match=message):
        score(make)


def test_the_random_policy_keeps_to_allowed_actions(lamp, score):
    make = type("Masked", (lamp,), {"action_masks": lambda self: np.arange(2) == self.place})
    assert score(make).score("clean").baseline == 6
