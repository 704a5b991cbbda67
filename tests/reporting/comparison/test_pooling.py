"""The statistics, against values worked by hand."""

import numpy as np
import pytest
from scipy.stats import trim_mean

from allweather.evaluation.intervals import Estimate, Sample
from allweather.evaluation.pooling import RunScores, interquartile_mean, mean
from allweather.evaluation.statistics import summarise


def run(values, clean=None, episodes=()):
    if clean is None:
        return RunScores(Sample.of_returns(values), episodes=episodes)
    return RunScores(Sample.of_returns(values, clean), Sample.of_returns(clean))


def steady(*scores):
    return [run([score, score]) for score in scores]


def test_tasks_and_seeds_weigh_the_same_whatever_their_counts():
    # (2 + 8) / 2 = 5 on the first task and 1 on the second. The episodes' own mean is 2.
    assert mean([[run([1, 2, 3]), run([8])], [run([1] * 4)]]).value == 3


def test_recovery_is_a_ratio_of_means_on_a_task_and_a_mean_of_ratios_over_tasks():
    first = [run([10, 10], [10, 10]), run([30, 30], [90, 90])]  # 20 / 50
    second = [run([800, 800], [1000, 1000])]
    assert mean([first]).value == pytest.approx(0.4)
    assert mean([first, second]).value == pytest.approx(0.6)
    assert interquartile_mean([first, second]).value == pytest.approx((1 + 1 / 3 + 0.8) / 3)


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([steady(1, 2, 3, 100), steady(0, 5, 6, 9)]).value == 4  # 2 3 5 6
    scores = np.random.default_rng(0).random((3, 3))
    found = interquartile_mean([steady(*task) for task in scores]).value
    assert found == pytest.approx(trim_mean(scores, 0.25, axis=None))


def test_the_margins_of_tasks_add_in_squares():
    perfect = [RunScores(Sample.of_successes([1] * 10))]
    margin = 1 - 0.025**0.1
    assert mean([perfect] * 4).interval == pytest.approx((1 - margin / 2, 1), abs=1e-3)


def test_seeds_have_students_interval():
    # Their standard error is 100/√3, and t is 4.303. So many episodes add nothing to speak of.
    seeds = [run([score] * 5000) for score in (400, 500, 600)]
    assert mean([seeds]).interval == pytest.approx((251.6, 748.4), abs=0.1)


def test_seeds_that_play_the_same_episodes_alike_add_no_evidence():
    returns = [900, 0, 950, 920, 910]
    one = mean([[run(returns)]]).interval
    assert mean([[run(returns)] * 4]).interval == pytest.approx(one)
    apart = [run(returns, episodes=[(seed, i) for i in range(5)]) for seed in range(4)]
    assert mean([apart]).interval[0] > one[0] + 200


def test_an_interval_is_as_wide_as_theory_says():
    # Each task's mean has a standard error of 1/√400, and that of four tasks half as much.
    low, high = mean([[run([-1, 1] * 200)]] * 4).interval
    assert (low, high) == pytest.approx((-1.96 / 40, 1.96 / 40), rel=0.12)


def test_episodes_are_paired():
    clean = np.random.default_rng(0).uniform(0, 100, 5000)
    paired, shuffled = (mean([[run(values / 2, clean)]]) for values in (clean, clean[::-1]))
    assert np.ptp(paired.interval) < 0.003 < 0.015 < np.ptp(shuffled.interval)


def test_one_run_has_the_figures_of_its_evaluation():
    values, clean = [3, 9, 4, 7, 1], [8, 9, 9, 7, 6]
    rows = [
        {"suite": suite, "adapter": None, "scene": "full", "return": value}
        for suite, returns in (("clean", clean), ("rain", values))
        for value in returns
    ]
    pooled, alone = mean([[run(values, clean)]]), summarise(rows)[1].recovery
    assert (pooled.value, *pooled.interval) == pytest.approx((alone.value, *alone.interval))


def test_what_the_episodes_cannot_tell_is_left_out():
    assert mean([[run([1])], steady(3)]) == Estimate(2, None)
    nothing, fine = [run([1, 1], [0, 0])], [run([1, 1], [2, 2])]
    assert mean([nothing, fine]) is None
    assert interquartile_mean([nothing, fine, fine, fine]) is None
    assert mean([[run([0, 1], [-1, 3])], fine]) == Estimate(0.5, None)
