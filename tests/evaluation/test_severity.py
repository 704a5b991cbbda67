"""Severity sweeps, and suites that change the scene."""

import pytest
from PIL import Image

import allweather as aw
from allweather.evaluation.outcome import Evaluation
from allweather.evaluation.statistics import half_severity

pytestmark = pytest.mark.usefixtures("short_episodes")


def evaluate(out, policy="reference", adapter=None, **options):
    options = {"episodes": 2, "video": False} | options
    return aw.evaluate("walker-walk", policy, adapter, out=out, **options)


@pytest.mark.parametrize(
    ("shares", "half"),
    [([1, 0.9, 0.1], 0.75), ([1, 0, 0.9], 0.25), ([1, 0.9, 0.6], None), ([0.4, 0.3, 0], 0)],
)
def test_half_is_lost_at_the_first_crossing(shares, half):
    assert half_severity([0, 0.5, 1], shares) == pytest.approx(half)


def test_a_sweep_finds_where_a_policy_goes_blind(tmp_path, monkeypatch):
    # The reward is the action, and the policy acts only while the frame is bright.
    monkeypatch.setattr("allweather.envs.mujoco.dmc.DmControl.step", lambda self, a: (a[0], False))
    aw.register_operator("dim", lambda frame, severity, rng: 0 * frame + 100 * (1 - severity))

    def policy(obs):
        return [float(obs.mean() > 40)] * 6

    result = evaluate(tmp_path, policy, suites=["dim@0.1+haze"], severities=[0.8, 0.4, 0, 0.2])
    dim, haze = result.sweeps
    assert (dim.operator, dim.severities, haze.half) == ("dim", (0, 0.2, 0.4, 0.8), None)
    assert [score.mean.value for score in dim.scores] == [24, 24, 24, 0]
    assert dim.half == pytest.approx(0.6)
    worst = Evaluation.read(tmp_path).about["clips"][-1]
    assert (worst["worst"], worst["suite"], worst["episode"]) == (0, "dim@0.8", 0)
    assert [score.suite for score in result.scores] == ["clean", "dim@0.1+haze"]
    assert len(result.rows) == 2 * (2 + 2 * 3)
    page = result.report.read_text()
    for text in ("soonest to dim, at 0.60", "Return against severity", "Episode 0 under dim@0.8"):
        assert text in page


def test_a_sweep_runs_both_sides_of_an_adapter(tmp_path):
    result = evaluate(tmp_path, adapter="dmc", suites=["rain@0.5"], severities=[0.5], episodes=1)
    assert [sweep.adapted for sweep in result.sweeps] == [False, True]
    assert result.sweeps[1].scores == tuple(result.score(s, True) for s in ("clean", "rain@0.5"))
    assert len(result.rows) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"severities": [2]}, r"in \[0, 1\]"),
        ({"severities": 0.5}, "is a list"),
        ({"severities": [0.5], "suites": ["video-hard"]}, "have none"),
        ({"severities": [0.5], "suites": ["vdcs-release"]}, "sweep vdcs"),
        ({"backgrounds": "clips"}, "replaces no background"),
        ({"backgrounds": "clips", "suites": ["video-hard"]}, "no folder"),
    ],
)
def test_bad_input_is_refused_before_the_run(tmp_path, options, message):
    with pytest.raises(aw.InputError, match=message):
        evaluate(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_scene_suites_start_from_the_full_scene_beside_its_clean_score(tmp_path):
    result = evaluate(tmp_path, suites=["video-hard", "unseen"])
    assert [(score.suite, score.scene) for score in result.scores] == [
        ("clean", "foreground"),
        ("clean", "full"),
        ("video-hard", "full"),
        ("unseen", "foreground"),
    ]
    first, second = (row for row in result.rows if row["suite"] == "video-hard")
    assert (first["backgrounds"], first["suite_version"]) == ("built-in", 1)
    assert first["clip"] != second["clip"]
    assert result.rows[0]["clip"] is None
    assert "even when it is clean" in result.report.read_text()
    assert result.report.read_text().count("do not compare with") == 2
    assert evaluate(tmp_path, suites=["video-hard", "unseen"]).rows == result.rows


@pytest.mark.usefixtures("no_page")
def test_the_releases_suite_takes_its_own_size_or_is_flagged(tmp_path, caplog):
    assert evaluate(tmp_path / "a", "random", suites=["vdcs-release"]).rows[0]["size"] == [64, 64]
    assert "defined for frames of 64 px" not in caplog.text
    assert evaluate(tmp_path / "b", suites=["vdcs-release"]).rows[0]["size"] == [84, 84]
    assert "defined for frames of 64 px" in caplog.text


def test_results_on_other_backgrounds_are_not_pooled(tmp_path):
    (tmp_path / "clips" / "beach").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "clips" / "beach" / "0.png")
    result = evaluate(tmp_path / "run", suites=["video-hard"], backgrounds=tmp_path / "clips")
    assert (result.rows[-1]["backgrounds"], result.rows[-1]["clip"]) == ("clips/", "beach")
    assert "do not compare" not in result.report.read_text()
    with pytest.raises(aw.InputError, match="other backgrounds"):
        evaluate(tmp_path / "run", suites=["video-hard"])
