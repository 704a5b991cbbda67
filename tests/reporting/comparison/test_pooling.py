"""The statistics, against values worked by hand."""

import numpy as np
import pytest
from scipy.stats import trim_mean

from allweather.evaluation.statistics import (
    Estimate,
    RunScores,
    interquartile_mean,
    mean,
    summarise,
)


def steady(*scores):
    return [RunScores([score, score]) for score in scores]


def test_tasks_and_seeds_weigh_the_same_whatever_their_counts():
    # (2 + 8) / 2 = 5 on the first task and 1 on the second. The episodes' own mean is 2.
    assert mean([[RunScores([1, 2, 3]), RunScores([8])], [RunScores([1] * 4)]]).value == 3


def test_recovery_is_a_ratio_of_means_on_a_task_and_a_mean_of_ratios_over_tasks():
    first = [RunScores([10, 10], [10, 10]), RunScores([30, 30], [90, 90])]  # 20 / 50
    second = [RunScores([800, 800], [1000, 1000])]
    assert mean([first]).value == pytest.approx(0.4)
    assert mean([first, second]).value == pytest.approx(0.6)
    assert interquartile_mean([first, second]).value == pytest.approx((1 + 1 / 3 + 0.8) / 3)


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([steady(1, 2, 3, 100), steady(0, 5, 6, 9)]).value == 4  # 2 3 5 6
    scores = np.random.default_rng(0).random((3, 3))
    found = interquartile_mean([steady(*task) for task in scores]).value
    assert found == pytest.approx(trim_mean(scores, 0.25, axis=None))


def test_the_bootstrap_keeps_the_tasks():
    assert mean([steady(0), steady(100)]) == Estimate(50, (50, 50))


def test_it_draws_seeds_and_episodes():
    # Of four draws from {0, 4}, all are alike with chance 1/16 at each end, which is over 2.5%.
    assert mean([steady(0, 4), steady(0, 4)]).interval == (0, 4)
    assert mean([[RunScores([0, 4])], [RunScores([0, 4])]]).interval == (0, 4)
    # Of six, all are 0 with chance 1/64, and at most one is 6 with chance 7/64.
    assert mean([steady(0, 6)] * 3).interval == pytest.approx((1, 5))
    # The middle two of those four draws are both 0 with chance 5/16.
    assert interquartile_mean([steady(0, 4), steady(0, 4)]) == Estimate(2, (0, 4))


def test_an_interval_is_as_wide_as_theory_says():
    # Each task's mean has a standard error of 1/√400, and that of four tasks half as much.
    low, high = mean([[RunScores([-1, 1] * 200)]] * 4).interval
    assert (low, high) == pytest.approx((-1.96 / 40, 1.96 / 40), rel=0.08)


def test_episodes_are_drawn_in_pairs():
    half = [RunScores([1, 50, 400], [2, 100, 800])]
    assert mean([half, half]).interval == pytest.approx((0.5, 0.5))


def test_one_run_has_the_figures_of_its_evaluation():
    values, clean = [3, 9, 4, 7, 1], [8, 9, 9, 7, 6]
    rows = [
        {"suite": suite, "adapter": None, "scene": "full", "return": value}
        for suite, returns in (("clean", clean), ("rain", values))
        for value in returns
    ]
    assert mean([[RunScores(values, clean)]]) == summarise(rows)[1].recovery


def test_what_the_episodes_cannot_tell_is_left_out():
    assert mean([[RunScores([1])], steady(3)]) == Estimate(2, None)
    nothing, fine = [RunScores([1, 1], [0, 0])], [RunScores([1, 1], [2, 2])]
    assert mean([nothing, fine]) is None
    assert interquartile_mean([nothing, fine, fine, fine]) is None
    assert mean([[RunScores([0, 1], [0, 2])], fine]) == Estimate(0.5, None)
