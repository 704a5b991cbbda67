"""The decision and the gate, on set scores and in seeded simulations."""

import re
from collections import Counter

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from allweather.evaluation.decision import chance, decide
from allweather.evaluation.gate import gate
from allweather.evaluation.statistics import summarise

WINS, LOSSES = [1] * 10, [0] * 10


def scores(metric="return", **suites):
    """Takes each suite's values without the adapter, and perhaps with it."""
    rows = [
        {"suite": suite, "adapter": adapter, "scene": "full", metric: value}
        for suite, sides in suites.items()
        for adapter, values in zip((None, "a"), sides, strict=False)
        for value in values
    ]
    return summarise(rows, metric)


def failures(clean, wet, random, threshold, metric="return"):
    return gate(scores(metric, clean=[clean], rain=[wet]), ["rain"], list(random), threshold)


def test_chance_is_that_of_a_one_sided_t_test():
    gains = np.array([3, -1, 4, 1, -5, 9])
    assert chance(gains) == pytest.approx(ttest_1samp(gains, 0, alternative="greater").pvalue)


@pytest.mark.parametrize(
    ("clean", "rain", "expected"),
    [
        (WINS, WINS, "deploy"),
        (WINS, LOSSES, "undecided"),
        ([1] * 9 + [0], WINS, "undecided"),
        ([1] * 6 + [0] * 4, WINS, "do not deploy"),
        ([1] * 4 + [0] * 6, WINS, "do not deploy"),
        ([0.99] * 10, WINS, "deploy"),
        ([0.9] * 10, WINS, "do not deploy"),
    ],
)
def test_the_decision_on_a_policy_that_rain_breaks(clean, rain, expected):
    assert decide(scores(clean=(WINS, clean), rain=(LOSSES, rain)))[0] == expected


def test_there_is_no_decision_without_an_adapter_and_no_deploying_on_four_episodes():
    assert decide(scores(clean=[WINS], rain=[LOSSES])) == (None, None)
    decision, reason = decide(scores(clean=([1] * 4, [1] * 4), rain=([0] * 4, [1] * 4)))
    assert decision == "undecided"
    assert "5 episodes" in reason


def test_harm_under_one_suite_outweighs_help_under_another():
    found = scores("success", clean=(WINS, WINS), rain=(LOSSES, WINS), jpeg=(WINS, LOSSES))
    assert decide(found) == (
        "do not deploy",
        "The adapter does harm under jpeg: the success rate is 0% (0 to 31%) with it and "
        "100% (69 to 100%) without, and worse in 10 of 10 paired episodes.",
    )


def test_harm_in_a_severity_sweep_counts():
    found = scores(clean=(WINS, WINS), rain=(LOSSES, WINS), **{"rain@1": (WINS, LOSSES)})
    assert decide(found[:4])[0] == "deploy"
    assert decide(found[:4], found[4:])[1].startswith("The adapter does harm under rain@1:")


def test_harm_is_found_where_there_is_no_share():
    found = scores(clean=([-100] * 10, [-300] * 10))
    assert found[1].recovery is None
    assert decide(found)[0] == "do not deploy"


def test_lost_success_is_harm_though_the_return_holds():
    rows = [
        {"suite": "clean", "adapter": adapter, "scene": "full", "return": 5, "success": won}
        for adapter, wins in ((None, WINS), ("a", [1] * 4 + [0] * 6))
        for won in wins
    ]
    decision, reason = decide(summarise(rows))
    assert decision == "do not deploy"
    assert "success rate is 40%" in reason


@pytest.mark.parametrize(
    ("rain", "jpeg", "expected", "least", "most_alarms"),
    [
        (880, 900, "deploy", 80, 8),
        (400, 900, "undecided", 85, 8),
        (880, 650, "do not deploy", 95, 100),
    ],
)
def test_decisions_on_noisy_returns(rain, jpeg, expected, least, most_alarms):
    rng = np.random.default_rng(0)
    means = {"clean": [[900], [900]], "rain": [[400], [rain]], "jpeg": [[900], [jpeg]]}
    trials = ({s: rng.normal(m, 100, (2, 10)) for s, m in means.items()} for _ in range(100))
    counts = Counter(decide(scores(**trial))[0] for trial in trials)
    assert counts[expected] >= least
    assert counts["do not deploy"] <= most_alarms


def test_a_perfect_policy_passes_once_its_episodes_show_it():
    def run(count):
        return failures([1] * count, [1] * count, [0] * count, 0.9, "success")

    assert run(10) == [
        "Under rain the policy keeps 100.0% (69.2 to 144.6%) of its lead over a random policy. "
        "To show 90.0% needs about 50 episodes."
    ]
    assert run(1)
    assert run(35)  # 0.025 ** (1 / 35) is just under 0.9
    assert not run(36)


def test_the_gate_counts_from_the_random_policy():
    (failure,) = failures([100] * 200, [95] * 200, [80] * 200, 0.9)
    assert "keeps 75.0%" in failure
    assert "not over 90.0%" in failure
    assert "no better than a random one" in failures([7, 9], [7, 9], [7, 9], 0)[0]


def test_clean_input_alone_passes_if_the_policy_beats_a_random_one():
    found = scores(clean=[[5, 9, 7, 8]])
    assert gate(found, ["clean"], [0, 1, 0, 1], 0.9) == []
    (failure,) = gate(found, ["clean"], [6, 3, 9, 2], 0.9)
    assert re.search(r"not shown to beat .* about \d+ episodes", failure)


def test_the_gate_judges_the_adapter_where_there_is_one():
    found = scores(clean=(WINS, WINS), rain=(LOSSES, WINS))
    assert gate(found, ["clean", "rain"], LOSSES, 0.6) == []


@pytest.mark.slow
@pytest.mark.parametrize("count", [5, 10, 20, 50, 100])
@pytest.mark.parametrize("threshold", [0.5, 0.9])
@pytest.mark.parametrize(("random", "noise"), [(0, 0), (0.5, 0), (0, 0.02), (0.5, 0.02), (0, 0.3)])
def test_a_share_ten_points_short_seldom_passes(count, threshold, random, noise):
    rng = np.random.default_rng(0)
    rates = [[1], [random + (threshold - 0.1) * (1 - random)], [random]]
    shape = 100, 3, count
    trials = (rng.random(shape) < rates) + rng.normal(0, noise, shape)
    assert sum(not failures(*trial, threshold) for trial in trials) <= 5


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "noise", "threshold"), [(1, 0.02, 0.9), (0.95, 0, 0.8)])
def test_as_many_episodes_as_the_gate_asks_for_usually_pass(rate, noise, threshold):
    rng = np.random.default_rng(0)

    def run(count):
        wins = rng.random((3, count)) < [[1], [rate], [0]]
        return " ".join(failures(*(wins + rng.normal(0, noise, wins.shape)), threshold))

    asked = [re.search(r"about (\d+)", run(10)) for _ in range(100)]
    assert np.mean([not run(int(match[1])) for match in asked if match]) > 2 / 3
