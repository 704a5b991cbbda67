import numpy as np
import pytest

import allweather as aw
from allweather.core import files
from allweather.envs.make import find_task
from allweather.evaluation.film import Recorder
from allweather.evaluation.protocol import plan_protocol

pytestmark = pytest.mark.usefixtures("short_episodes")


def evaluate(out, task="walker-walk", policy="reference", adapter="dmc", **options):
    options = {"episodes": 3, "video": False, "device": "cpu"} | options
    return aw.evaluate(task, policy, adapter, out=out, **options)


@pytest.mark.usefixtures("no_page")
def test_all_four_conditions_are_run_each_on_its_scene_whatever_the_batch_size(tmp_path):
    result = evaluate(tmp_path, suites=["vdcs"], batch=3)
    assert [(s.suite, s.adapter, s.scene) for s in result.scores] == [
        ("clean", None, "foreground"),
        ("clean", "dmc", "full"),
        ("vdcs", None, "foreground"),
        ("vdcs", "dmc", "full"),
    ]
    rows = files.read_rows(tmp_path / "episodes.jsonl")
    assert rows == result.rows
    assert [(row["episode"], row["length"]) for row in rows] == [(0, 12), (1, 12), (2, 12)] * 4
    assert all(rows[-1][key] for key in ("policy_hash", "adapter_hash", "suite_hash", "size"))
    returns = [row["return"] for row in rows]
    assert result.score("vdcs", adapted=True).recovery.value == pytest.approx(
        sum(returns[9:]) / sum(returns[:3])
    )
    assert evaluate(tmp_path / "singly", batch=1).rows == rows


def test_an_episode_has_one_start_and_one_corruption_in_any_condition_or_batch():
    protocol = plan_protocol(
        find_task("walker-walk"), "reference", "dmc", scene="foreground", seed=5
    )

    def film(adapted, numbers):
        condition = protocol.condition("vdcs", adapted)
        recorder = Recorder(protocol, condition, {len(numbers) - 1: 500})
        *_, last = protocol.run(condition, numbers, recorder)
        columns = recorder.film(last).columns
        return columns["frames"][0], columns["corruptions"], columns["captions"]

    np.testing.assert_equal(film(False, [2]), film(True, [0, 1, 2]))
    assert not np.array_equal(film(False, [2])[2], film(False, [1])[2])


@pytest.mark.usefixtures("no_page")
def test_a_blind_policy_scores_the_same_in_every_condition(tmp_path):
    scores = evaluate(tmp_path, policy="random").scores
    assert len({score.returns for score in scores}) == 1
    assert len(set(scores[0].returns)) == 3


@pytest.mark.usefixtures("no_page")
def test_a_full_scene_policy_gets_restored_frames(tmp_path):
    brightness = []

    def policy(obs):
        brightness.append(obs.mean())
        return np.zeros(6)

    result = evaluate(tmp_path, policy=policy, suites=["clean"], episodes=1)
    assert result.rows[-1]["adapter_output"] == "restored"
    assert min(brightness) > 40


@pytest.mark.usefixtures("no_page")
def test_a_chosen_output_tells_the_scene_of_a_policy_with_no_spec(tmp_path):
    adapter = aw.Adapter.load("dmc", output="foreground")
    rows = evaluate(tmp_path, policy="random", adapter=adapter, suites=[], episodes=1).rows
    assert [(r["scene"], r["adapter_output"]) for r in rows] == [
        ("foreground", None),
        ("full", "foreground"),
    ]


@pytest.mark.usefixtures("no_page")
def test_ctrl_c_keeps_finished_episodes_and_the_same_call_carries_on(tmp_path, interrupt):
    interrupt(files, "append_row", nth=5)
    with pytest.raises(KeyboardInterrupt):
        evaluate(tmp_path)
    kept = files.read_rows(tmp_path / "episodes.jsonl")
    evaluate(tmp_path)
    rows = files.read_rows(tmp_path / "episodes.jsonl")
    assert (len(kept), len(rows), rows[:4]) == (4, 12, kept)
    with pytest.raises(aw.InputError, match="seed was 0, now 1"):
        evaluate(tmp_path, seed=1)


@pytest.mark.usefixtures("no_page")
def test_results_under_an_older_suite_are_not_reused(tmp_path):
    rows = evaluate(tmp_path, adapter=None, episodes=1).rows
    files.write_rows(tmp_path / "episodes.jsonl", [rows[0], rows[1] | {"suite_hash": "older"}])
    with pytest.raises(aw.InputError, match="another definition of 'vdcs'"):
        evaluate(tmp_path, adapter=None, episodes=1)


@pytest.mark.usefixtures("no_page")
def test_a_random_policy_resumes_and_numpy_numbers_are_taken(tmp_path):
    for episodes in (1, 2):
        evaluate(
            tmp_path, policy="random", adapter=None, suites=[], episodes=episodes, seed=np.int64(1)
        )
    assert [path.name for path in tmp_path.glob("*.jsonl")] == ["episodes.jsonl"]
    files.append_row(tmp_path / "episodes.jsonl", {"format": 1})
    with pytest.raises(aw.InputError, match=r"Line 3 .* not an episode's row"):
        evaluate(tmp_path, policy="random", adapter=None, suites=[], seed=1)


@pytest.mark.usefixtures("no_page")
def test_results_of_code_that_may_have_changed_are_set_aside(tmp_path):
    first, second = (
        evaluate(tmp_path, policy=lambda obs, a=a: np.full(6, a), adapter=None, suites=[])
        for a in (-1, 1)
    )
    assert first.scores[0].returns != second.scores[0].returns
    assert files.read_rows(tmp_path / "episodes-1.jsonl") == first.rows


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"adapter": None, "scene": "full"}, "trained on the foreground scene"),
        ({"task": "fish-swim", "policy": "random"}, "not on fish-swim"),
    ],
)
def test_another_scene_or_task_is_flagged(tmp_path, caplog, options, warning):
    result = evaluate(tmp_path, suites=[], episodes=1, **options)
    assert warning in caplog.text
    assert warning in result.report.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suites": ["vdcs", "snwo"]}, "Did you mean snow"),
        ({"episodes": 0}, "from 1 to 10000"),
        ({"seed": -1}, "seed must be"),
        ({"size": 64}, "takes frames of size"),
        ({"scene": "half"}, "Unknown scene"),
        ({"policy": lambda obs: np.zeros(2)}, r"shape \(6,\)"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(aw.InputError, match=message):
        evaluate(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
