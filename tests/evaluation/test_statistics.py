import pytest
from scipy.stats import binomtest

import allweather as aw
from allweather.core.files import write_rows
from allweather.evaluation.intervals import Estimate, Sample, gain, mean, share
from allweather.evaluation.statistics import summarise
from allweather.evaluation.verdict import verdict


def rows(suite, adapter, returns, **more):
    shared = {"suite": suite, "adapter": adapter, "scene": "full", **more}
    return [shared | {"return": value} for value in returns]


def recovery(returns, clean, random=()):
    samples = (Sample.of_returns(side, clean, random) for side in (returns, clean))
    return share(*samples, random or 0)


@pytest.mark.parametrize(("wins", "count"), [(0, 5), (10, 10), (7, 10), (45, 50), (9990, 10_000)])
def test_successes_have_the_clopper_pearson_interval(wins, count):
    exact = binomtest(wins, count).proportion_ci()
    found = mean(Sample.of_successes([1] * wins + [0] * (count - wins)))
    assert found.interval == pytest.approx(exact, abs=0.05 * (exact.high - exact.low))


def test_episodes_that_look_alike_allow_for_one_that_does_not():
    kept = 0.025**0.1  # the least weight of the ten that were seen
    assert mean(Sample.of_returns([1000] * 10)).interval == pytest.approx((692, 1000), abs=1)
    assert recovery([1000] * 10, [1000] * 10).interval == pytest.approx((kept, 1 / kept), abs=2e-3)
    found = gain(Sample.of_successes([1] * 10), Sample.of_successes([0] * 10))
    assert (found.value, *found.interval) == pytest.approx((1, kept, 1), abs=1e-3)


def test_recovery_is_a_ratio_of_means_that_count_from_the_random_policy():
    assert recovery([50, 900], [100, 900]).value == 0.95
    assert recovery([-400, -200], [-100, -100], [-1000, -1200]).value == 0.8


def test_what_the_episodes_cannot_bound_has_no_interval():
    assert recovery([5], [10]) == Estimate(0.5, None)
    assert recovery([0, 0], [0, 0]) is None
    assert recovery([5, 6, 7], [9, 0, 12], [4, 8, 6]).interval is None
    assert mean(Sample.of_returns([0] * 10)) == Estimate(0, None)
    assert mean(Sample.of_returns([-200] * 10)) == Estimate(-200, None)


def test_only_shared_episodes_are_scored_and_unlike_suites_are_not_pooled(tmp_path):
    def evaluate(suite, episodes):
        options = {"suites": [suite], "episodes": episodes, "video": False, "out": tmp_path}
        return aw.evaluate("toy-dot", "random", **options)

    stored = evaluate("rain", 3).rows
    returns = {"clean": [100, 300, 900], "rain": [50, 50]}
    stored = [
        row | {"return": returns[row["suite"]][row["episode"]]}
        for row in stored
        if row["episode"] < len(returns[row["suite"]]) and not row.get("baseline")
    ]
    write_rows(tmp_path / "episodes.jsonl", stored)
    clean, wet = evaluate("rain", 2).scores
    assert (clean.mean.value, wet.recovery.value) == (200, 0.25)
    write_rows(tmp_path / "episodes.jsonl", [stored[0] | {"suite_hash": "other"}, *stored[1:]])
    with pytest.raises(aw.InputError, match="another definition"):
        evaluate("rain", 2)


def test_headlines_carry_their_intervals():
    results = [("clean", None, 1000), ("clean", "a", 1000), ("vdcs", None, 0), ("vdcs", "a", 1000)]
    scores = summarise(row for *key, value in results for row in rows(*key, [value] * 10))
    assert verdict(scores) == [
        "Under vdcs the policy keeps 0.0% (0.0 to 30.8%) of its clean return; behind the adapter, "
        "100.0% (69.2 to 144.6%).",
        "The policy earns 1000 (692 to 1000) on clean input.",
        "On clean input it keeps 100.0% (69.2 to 144.6%) behind the adapter.",
    ]
    assert [score.gain and score.gain.value for score in scores] == [None, 0, None, 1000]


def test_a_baseline_that_shares_do_not_count_from_changes_no_score():
    played = rows("clean", None, [9, 8, 7]) + rows("rain", None, [6, 5, 7])
    random = rows("clean", None, [4, 4, 4], baseline=True)
    assert summarise(played + random, from_baseline=False) == summarise(played)
    assert summarise(played + random)[1].recovery.value == 0.5


def test_the_verdict_gives_both_rates_of_success_where_they_differ():
    passing = rows("clean", None, [1] * 10, success=False, success_once=True)
    assert summarise(passing, "success_once")[0].mean.value == 1
    assert (
        "at any step in 100% (69 to 100%) of episodes, and at the end in 0% (0 to 31%)"
        in verdict(summarise(passing, "success"))[-1]
    )
    older = rows("clean", None, [1], success=True)
    for mixed in (older, older + passing):
        assert summarise(mixed)[0].success_once is None
        assert "any step" not in " ".join(verdict(summarise(mixed)))
