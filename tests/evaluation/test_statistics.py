import numpy as np
import pytest

from allweather import InputError
from allweather.evaluation.statistics import mean, recovery, summarise
from allweather.evaluation.verdict import table, verdict


def rows(suite, adapter, returns, suite_hash=None):
    shared = {
        "suite": suite,
        "suite_hash": suite_hash or suite,
        "adapter": adapter,
        "scene": "full",
    }
    return [shared | {"episode": i, "return": value} for i, value in enumerate(returns)]


def test_recovery_is_a_ratio_of_means_and_resamples_pairs():
    estimate = recovery([50, 900], [100, 900])
    assert estimate.value == 0.95
    assert estimate.interval == (0.5, 1)  # each episode drawn twice


def test_the_interval_is_the_normal_one_for_many_episodes():
    returns = np.random.default_rng(0).normal(500, 100, 400)
    reach = 1.96 * returns.std() / 20
    assert mean(returns).interval == pytest.approx(
        returns.mean() + reach * np.array([-1, 1]), abs=0.6
    )


def test_degenerate_cases():
    assert recovery([5], [10]).interval is None
    assert recovery([0, 0], [0, 0]) is None
    assert recovery([5] * 10, [0] * 9 + [10]).interval is None


def test_only_shared_episodes_are_scored():
    clean, wet = summarise(rows("clean", None, [100, 300, 900]) + rows("rain", None, [50, 50]))
    assert (clean.mean.value, wet.recovery.value) == (200, 0.25)


def test_unlike_suites_are_not_pooled():
    with pytest.raises(InputError, match="two definitions"):
        summarise(rows("clean", None, [1]) + rows("clean", "a", [1], suite_hash="other"))


@pytest.mark.parametrize(("clean", "harms"), [(990, False), (800, True)])
def test_the_verdict_says_if_the_adapter_harms_clean_input(clean, harms):
    results = [
        ("clean", None, 1000),
        ("clean", "a", clean),
        ("vdcs", None, 200),
        ("vdcs", "a", 970),
    ]
    scores = summarise(row for *key, value in results for row in rows(*key, [value] * 10))
    first, second = verdict(scores)
    assert (
        first == "Under vdcs the policy keeps 20.0% of its clean return; behind the adapter, 97.0%."
    )
    assert ("makes clean input worse" in second) == harms
    assert table(scores)[-1] == (
        "vdcs",
        "with",
        "full",
        "970",
        "970 to 970",
        "97.0%",
        "97.0 to 97.0%",
    )
