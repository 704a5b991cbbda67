"""Runs and policies of the agents that learn from pixels. Never regenerate a fixture."""

import shutil
from pathlib import Path

import pytest

import allweather as aw
from allweather.core.files import read_json, read_rows

V1 = Path(__file__).parent / "v1" / "agents"
EXPECTED = read_json(V1 / "actions.json")


@pytest.mark.parametrize("agent", EXPECTED)
def test_a_policy_acts_as_it_did(agent):
    policy, env = aw.load_policy(V1 / f"{agent}.safetensors"), aw.make("toy-dot")
    policy.reset(seed=0)
    actions = [policy.act(env.reset(seed=seed)[0]).tolist() for seed in range(2)]
    assert actions[-1] == pytest.approx(EXPECTED[agent], abs=1e-4)


def test_a_stopped_run_carries_on(tmp_path):
    run = shutil.copytree(V1 / "stopped", tmp_path / "run")
    before = read_rows(run / "metrics.jsonl")
    aw.train("drqv2", "toy-dot", run, preset="debug", env_steps=120, device="cpu")
    after = read_rows(run / "metrics.jsonl")
    assert (len(before), len(after), after[:1]) == (1, 3, before)
