"""A larger budget for a finished run, and evaluation under other conditions than training's."""

import shutil

import pytest

import allweather as aw
from allweather.compute.weights import Weights
from allweather.core.files import read_json, read_rows
from allweather.workflows.train import resolve

SHORT = {"preset": "debug", "episode_steps": 5, "warmup_steps": 10, "eval_every": 20}


def train(out, agent="drqv2", **options):
    return aw.train(agent, "toy-dot", out, device="cpu", **SHORT | options)


def checkpoint(run):
    return Weights.load(run / "policy" / "checkpoint.safetensors", "checkpoint").hash


@pytest.mark.parametrize("agent", ["drqv2", "dreamerv3"])
def test_a_finished_run_ends_as_one_that_always_had_the_larger_budget(agent, tmp_path):
    run = train(tmp_path / "grown", agent, env_steps=30)
    before = aw.load_policy(run).hash
    train(run, agent, env_steps=60)
    whole = train(tmp_path / "whole", agent, env_steps=60)
    assert checkpoint(run) == checkpoint(whole)
    assert aw.load_policy(run).hash == aw.load_policy(whole).hash != before
    assert aw.load_policy(run / ".superseded" / "1").hash == before
    assert read_json(run / "config.json")["config"]["env_steps"] == 60


def test_a_run_that_cannot_carry_on_is_left_as_it_was(tmp_path):
    run = train(tmp_path, env_steps=30)
    config = read_json(run / "config.json")
    for options, message in [({"env_steps": 20}, "was 30"), ({"env_steps": 40, "tau": 0.5}, "tau")]:
        with pytest.raises(aw.InputError, match=message):
            train(run, **options)
    shutil.rmtree(run / "policy" / "replay")
    with pytest.raises(aw.InputError, match="is gone"):
        train(run, env_steps=40)
    assert read_json(run / "config.json") == config
    assert (run / "policy.safetensors").exists()


@pytest.mark.usefixtures("no_page")
def test_a_sweep_carries_a_run_on_and_scores_it_anew(tmp_path):
    def sweep(env_steps):
        (tmp_path / "grid.toml").write_text(
            f'[train.a]\nagent = "drqv2"\ntask = "toy-dot"\npreset = "debug"\n'
            f'env_steps = {env_steps}\n[evaluate.b]\npolicy = "@a"\nsuites = ["clean"]\n'
            "episodes = 1\nvideo = false\n"
        )
        return aw.sweep(tmp_path / "grid.toml", out=tmp_path / "out", jobs=0)

    sweep(60)
    trained, scored = sweep(80)
    assert "Carrying on from 60" in trained.log.read_text()
    (row,) = read_rows(scored.folder / "episodes.jsonl")
    assert row["policy_hash"] == aw.load_policy(trained.folder).hash
    with pytest.raises(aw.InputError, match="env_steps was 80"):
        sweep(60)


def test_evaluation_under_suites_changes_no_weight_and_gives_a_curve_for_each(tmp_path):
    plain = train(tmp_path / "plain", env_steps=40)
    run = train(tmp_path / "run", env_steps=40, eval_suites=["clean", "video-hard"])
    assert checkpoint(run) == checkpoint(plain)
    row, plain_row = (read_rows(folder / "metrics.jsonl")[-1] for folder in (run, plain))
    assert row["eval_return"] == row["eval_return/clean"] == plain_row["eval_return"]
    assert row["eval_return/video-hard"] != row["eval_return"]
    with pytest.raises(aw.InputError, match="eval_suites was"):
        train(run, env_steps=60)
    assert "toy-dot under video-hard" in aw.report(run, tmp_path / "report").read_text()


def test_that_evaluation_has_the_test_clips_and_the_adapter_that_training_lacks():
    options = {"suite": "video-easy", "scene": "foreground", "eval_adapter": "dmc"}
    plan = resolve("drqv2", "walker-walk", "unused", eval_suites=["vdcs", "video-hard"], **options)
    assert (plan.setup.adapter, plan.setup.config.clips.split) == (None, "train")
    for setup in plan.evaluations.values():
        found = setup.adapter.output, setup.config.scene, setup.config.clips.split
        assert found == ("foreground", "full", "test")
    with pytest.raises(aw.InputError, match="--eval-every"):
        resolve("drqv2", "toy-dot", "unused", eval_suites=["vdcs"], eval_every=0)
