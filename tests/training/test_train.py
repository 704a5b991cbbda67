import pytest

import allweather as aw
from allweather.agents.distill.student import Student
from allweather.core.files import read_json, read_rows
from allweather.training import loop
from allweather.workflows.train import resolve


def train(out, task="cartpole-swingup", **options):
    short = {"preset": "debug", "size": 32, "device": "cpu", "env_steps": 480, "episode_steps": 6}
    return aw.train("distill", task, out, **short | options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"))


def test_the_run_folder_is_a_policy(run):
    policy = aw.load_policy(run)
    assert policy.spec == aw.PolicySpec("cartpole-swingup", (32, 32), "full", 3, 2)
    assert policy.act(aw.make("cartpole-swingup", size=32).reset(seed=0)[0]).shape == (1,)
    last = read_rows(run / "metrics.jsonl")[-1]
    assert last["env_steps"] == 2 * last["agent_steps"] >= 240
    saved = read_json(run / "config.json")
    assert saved["config"]["teacher_width"] == 32
    assert saved["provenance"]["gl_fps"] > 0


def test_a_run_broken_in_each_stage_ends_as_an_unbroken_one(run, tmp_path, interrupt):
    def log(folder):
        return [row | {"seconds": 0} for row in read_rows(folder / "metrics.jsonl")]

    interrupt(loop, "save_checkpoint", nth=3)  # after the round's shard and log row are written
    interrupt(Student, "update", nth=5)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path)
    assert aw.load_policy(train(tmp_path)).hash == aw.load_policy(run).hash
    assert log(tmp_path) == log(run)


def test_departures_from_the_preset_are_told_by_the_run_alone(run, caplog):
    with caplog.at_level("INFO", "allweather"):
        resolve("distill", "toy-dot", "unused", preset="debug", env_steps=480)
        assert "except" not in caplog.text
        train(run)
    assert "Preset debug, except env_steps=480, episode_steps=6." in caplog.text


def test_a_changed_setting_is_refused(run):
    with pytest.raises(aw.InputError, match="seed was 0, now 1"):
        train(run, seed=1)


def test_a_teacher_is_reused_for_its_own_task_only(run, tmp_path):
    again = train(tmp_path / "a", teacher=run, scene="foreground", env_steps=96)
    assert {row["stage"] for row in read_rows(again / "metrics.jsonl")} == {"policy"}
    assert aw.load_policy(again).spec.scene == "foreground"
    with pytest.raises(aw.InputError, match="is for cartpole-swingup"):
        train(tmp_path / "b", "walker-walk", teacher=run)
    assert not (tmp_path / "b").exists()


def test_a_replay_that_cannot_fit_is_refused_before_the_teacher_trains(tmp_path):
    with pytest.raises(aw.InputError, match="The replay would take"):
        train(tmp_path / "run", env_steps=10**10, student_replay=10**9)
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    assert aw.load_policy(train(tmp_path, device="cuda")).spec.task == "cartpole-swingup"
