"""`score --policy`."""

import numpy as np
import pytest
import torch

import allweather as aw
from allweather.cli import main
from allweather.core.files import read_rows
from allweather.evaluation.action_shift import Spread


def brighter(frame, severity, rng):
    return frame + 12


@pytest.fixture(autouse=True)
def _operator():
    aw.register_operator("brighter", brighter)


def shifts(result, side="without"):
    return {row["corruption"]: row[side]["action_shift"] for row in result.rows}


def test_a_shift_is_in_units_of_the_clean_spread(dataset, tmp_path):
    def policy(step):
        return [step[dataset.camera].mean(), step[dataset.state][1]]

    def halfway(frame):
        return frame - 6

    result = aw.score(dataset.path, halfway, tmp_path / "out", policy=policy, suites=["brighter"])
    spread = np.concatenate(dataset.frames).mean((1, 2, 3)).std()
    clean, bright = result.rows
    assert clean["without"]["action_shift"] == 0
    assert bright["without"]["action_shift"] == pytest.approx(12 / spread / 2, rel=0.01)
    assert list(shifts(result, "with").values()) == pytest.approx([6 / spread / 2] * 2, rel=0.01)
    low, high = bright["without"]["action_shift_interval"]
    assert 0 <= low < bright["without"]["action_shift"] <= high


def test_labels_only_agree_or_differ():
    clean = np.array([[0], [0], [9], [9]])
    assert Spread(clean, are_labels=True).shift(np.array([[1], [0], [9], [9]]), clean) == 0.5


def test_a_part_that_never_varies_has_a_least_unit():
    assert Spread(np.array([[0.0, 1], [4, 1]]), are_labels=False).units.tolist() == [2, 0.05]


def test_memory_and_chance_are_the_same_in_every_replay(make_dataset, tmp_path):
    class Blind:
        def reset(self):
            self.total = 0

        def select_action(self, step):
            told.add(step["task"])
            self.total += torch.randn(1, 2) + np.random.rand()  # noqa: NPY002
            return self.total

    told = set()
    result = aw.score(make_dataset("lerobot-v3").path, out=tmp_path / "out", policy=Blind())
    assert set(shifts(result).values()) == {0}
    assert result.verdict[0].startswith("No fault moves")
    assert told == {"lift the cube", ""}
    assert result.rows[1]["with"] is None


def test_chance_that_no_seed_fixes_is_shown(make_dataset, tmp_path):
    def policy(step):
        return np.random.default_rng().normal(size=2)

    result = aw.score(make_dataset("minari").path, None, tmp_path / "o", policy=policy, suites=[])
    assert "A seed does not fix this policy" in result.verdict[0]


def test_a_policy_that_never_varies_gets_no_number(make_dataset, tmp_path):
    with pytest.raises(aw.InputError, match="one and the same action"):
        aw.score(make_dataset("minari").path, out=tmp_path / "out", policy=lambda step: [0.1])


def test_the_page_ranks_the_faults_of_a_shipped_policy(tmp_path, capsys):
    data = aw.collect("walker-walk", "reference", tmp_path / "w.h5", frames=18, episode_steps=8)
    line = f"score {data} --policy reference --adapter dmc --suites jpeg snow --frames 2"
    assert main([*line.split(), "--out", str(tmp_path / "out")]) == 0
    printed, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text()
    assert "snow@0.6 moves the actions of reference most" in printed
    assert page.index("<td>snow@0.6") < page.index("<td>jpeg@0.7") < page.index("<td>clean")
    snow = read_rows(tmp_path / "out/scores.jsonl")[2]
    assert snow["with"]["action_shift"] < snow["without"]["action_shift"] / 3
