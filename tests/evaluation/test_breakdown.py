"""Finding the costly fault of a switching suite, and finding none where there is none."""

import numpy as np
import pytest

from allweather.evaluation.breakdown import WINDOWS, Window, break_down, losses_ahead
from allweather.evaluation.steps import Steps

FAULTS = list("abcdefg")


def schedule(rng, length):
    """Stays with a chance of 0.8, as VDCS does."""
    moves = (rng.random(length) < 0.2) * rng.integers(1, 7, length)
    return (rng.integers(7) + moves.cumsum()) % 7


def episode(faults, rewards, clean):
    names = [frozenset(FAULTS[fault]) for fault in faults[: len(rewards)]]
    return Steps(np.array(rewards, float), names), Steps(np.array(clean, float), [])


def at_once(rng, faults):
    return faults != 2, np.ones(200)


def lasting(rng, faults):
    """Each frame with the fault lowers all later rewards."""
    return 1 - 0.02 * (faults == 2).cumsum(), np.ones(200)


def rare_and_late(rng, faults):
    """Every 25th step pays, unless the fault came some steps before."""
    clean = np.arange(200) % 25 == 24
    return clean & (np.roll(faults, 12) != 2), clean


def early_end(rng, faults):
    falls = np.flatnonzero((faults == 2) & (rng.random(200) < 0.2))
    return np.ones(min([*(falls + 2), 200])), np.ones(200)


def test_losses_by_hand():
    losses = dict(zip(WINDOWS, losses_ahead(np.array([2, 1, 1]), np.full(7, 2)), strict=True))
    assert losses[Window(1)].tolist() == [0, 1, 1]
    assert losses[Window(5)].tolist() == [0 + 1 + 1 + 2 + 2, 1 + 1 + 2 + 2 + 2, 1 + 2 + 2 + 2 + 2]
    assert losses[Window(5, rise=True)].tolist() == [6, 8, 9 - 5 * 1]


def test_means_by_hand():
    pairs = [episode([0, 0, 1], [1, 0, 1], [1, 1, 1]), episode([0, 1], [0, 3], [2, 2])]
    np.testing.assert_equal(break_down(pairs, FAULTS[:3]).lost[0], [3 / 3, -1 / 2, np.nan])


@pytest.mark.parametrize("damage", [at_once, lasting, rare_and_late, early_end])
def test_the_cause_stands_out_however_it_costs(damage):
    rng = np.random.default_rng(0)
    schedules = [schedule(rng, 200) for _ in range(30)]
    found = break_down([episode(one, *damage(rng, one)) for one in schedules], FAULTS)
    assert np.flatnonzero(found.excess[found.clearest] > found.threshold).tolist() == [2]


def test_equal_losses_and_none_are_not_told_apart():
    rng = np.random.default_rng(0)
    for rewards in (np.full(50, 0.1), np.full(50, 0.3)):
        pairs = [episode(schedule(rng, 50), rewards, np.full(50, 0.3)) for _ in range(10)]
        assert break_down(pairs, FAULTS).clearest is None


@pytest.mark.parametrize("runs", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_chance_is_seldom_taken_for_a_cause(runs):
    """Short episodes that end early at random. Four standard errors over the level are allowed."""
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(runs):
        lengths = rng.integers(5, 16, 10)
        pairs = [episode(schedule(rng, n), np.ones(n), np.ones(16)) for n in lengths]
        alarms += break_down(pairs, FAULTS).clearest is not None
    assert alarms <= 0.025 * runs + 4 * (0.025 * runs) ** 0.5
