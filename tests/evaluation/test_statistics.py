import numpy as np
import pytest

import allweather as aw
from allweather.core.files import write_rows
from allweather.evaluation.statistics import RunScores, mean, summarise
from allweather.evaluation.verdict import verdict
from allweather.reporting.evaluation_page import scores_table


def rows(suite, adapter, returns):
    return [{"suite": suite, "adapter": adapter, "scene": "full", "return": r} for r in returns]


def recovery(returns, clean):
    return mean([[RunScores(returns, clean)]])


def test_recovery_is_a_ratio_of_means_and_resamples_pairs():
    estimate = recovery([50, 900], [100, 900])
    assert estimate.value == 0.95
    assert estimate.interval == (0.5, 1)  # each episode drawn twice


def test_the_interval_is_the_normal_one_for_many_episodes():
    returns = np.random.default_rng(0).normal(500, 100, 400)
    reach = 1.96 * returns.std() / 20
    assert mean([[RunScores(returns)]]).interval == pytest.approx(
        returns.mean() + reach * np.array([-1, 1]), abs=0.6
    )


def test_degenerate_cases():
    assert recovery([5], [10]).interval is None
    assert recovery([0, 0], [0, 0]) is None
    assert recovery([5] * 10, [0] * 9 + [10]).interval is None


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
    assert tuple(cell.text for cell in scores_table(scores).rows[-1]) == (
        "vdcs",
        "with",
        "full",
        "970",
        "970 to 970",
        "97.0%",
        "97.0 to 97.0%",
    )
