"""Files that a release wrote must open in every later one. Never regenerate a fixture."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import allweather as aw
from allweather.core.files import read_json, read_rows
from allweather.data.episodes import EpisodeFile

V1 = Path(__file__).parent / "v1"
FRAME = (np.arange(16 * 16 * 3) % 251).astype(np.uint8).reshape(16, 16, 3)


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))


@pytest.mark.usefixtures("v1")
class TestVersion1:
    def test_weights_give_the_outputs_that_they_gave(self):
        expected = read_json(Path("outputs.json"))
        adapter = aw.Adapter.load("adapter.safetensors", output="restored", device="cpu")
        assert np.abs(adapter(FRAME[:8, :8]).astype(int) - expected["restored"]).max() <= 1
        action = aw.load_policy("policy.safetensors").act(FRAME)
        assert action == pytest.approx(expected["action"], abs=1e-4)

    def test_episodes(self):
        file = EpisodeFile(Path("frames.h5"))
        assert (file.header["task"], file.lengths) == ("cartpole-swingup", [4, 4])
        assert {name: column.shape for name, column in next(file.read()).items()} == {
            "actions": (4, 1),
            "foreground": (4, 8, 8, 3),
            "frames": (4, 8, 8, 3),
            "masks": (4, 8, 8),
            "rewards": (4,),
            "states": (4, 5),
            "terminated": (4,),
        }

    def test_a_stopped_fit_carries_on(self):
        before = read_rows(Path("fit/metrics.jsonl"))
        aw.fit("frames.h5", "fit", steps=16, widths=(2, 2), experts=2, batch_size=2, device="cpu")
        after = read_rows(Path("fit/metrics.jsonl"))
        assert (len(before), len(after), after[:2]) == (2, 9, before)

    def test_a_stopped_training_run_carries_on(self):
        before = read_rows(Path("train/metrics.jsonl"))
        settings = {"teacher_share": 1.0, "teacher_width": 4, "env_steps": 360, "device": "cpu"}
        aw.train("distill", "cartpole-swingup", "train", preset="debug", size=16, **settings)
        after = read_rows(Path("train/metrics.jsonl"))
        assert (len(before), len(after), after[:1]) == (1, 3, before)

    def test_a_teacher_is_reused(self):
        settings = {"teacher": "teacher.safetensors", "env_steps": 1, "size": 16}
        run = aw.train("distill", "cartpole-swingup", "new", preset="debug", **settings)
        assert aw.load_policy(run).spec.size == (16, 16)

    def test_an_evaluation_keeps_its_rows(self):
        before = read_rows(Path("evaluation/episodes.jsonl"))
        weights = "policy.safetensors", "adapter.safetensors"
        result = aw.evaluate(
            "cartpole-swingup", *weights, episodes=1, out="evaluation", video=False
        )
        assert result.rows == before == read_rows(Path("evaluation/episodes.jsonl"))
