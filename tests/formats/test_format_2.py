"""Format 2 of weight files and run configs, and the table that leads to it from format 1.

Never regenerate a fixture. `keys-in-format-1.json` lists each agent's settings and its first
learner's modules, in order, as the first release had them.
"""

import json
import shutil
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

import allweather as aw
from allweather.compute.weights import Weights
from allweather.core.files import read_json, read_rows
from allweather.core.formats import (
    MODULES,
    SETTINGS,
    original_settings,
    original_tensor_name,
    upgrade_settings,
    upgrade_tensor_name,
)
from allweather.workflows import train

V1, V2 = Path(__file__).parent / "v1" / "agents", Path(__file__).parent / "v2"
OLD_KEYS = read_json(V2 / "keys-in-format-1.json")


def header(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["allweather"])


@pytest.mark.parametrize("agent", OLD_KEYS)
def test_the_table_leads_from_each_old_key_to_todays(agent):
    settings, modules = (OLD_KEYS[agent][part].split() for part in ("settings", "modules"))
    options = {"termination": True} if "termination" in settings else {}
    plan = train.resolve(agent, "toy-dot", "unused", preset="debug", device="cpu", **options)
    old = dict.fromkeys(settings, 1) | {"agent": agent}
    new = upgrade_settings(old)
    assert new.keys() <= plan.config.keys()
    assert (upgrade_settings(new), original_settings(new)) == (new, old)

    # A checkpoint knows an optimiser's state by its parameter's place, so the order counts too.
    names = plan.stages[0].make_learner().state_dict()
    found = dict.fromkeys(f"net.{name.rpartition('.')[0]}." for name in names if "." in name)
    assert [upgrade_tensor_name(f"net.{module}.", agent) for module in modules] == list(found)

    assert [original_tensor_name(name, agent) for name in found] == [f"net.{m}." for m in modules]

    assert SETTINGS.get(agent, {}).keys() <= {*settings}
    for module in MODULES[agent]:
        assert any(f"{name}.".removeprefix("net.").startswith(f"{module}.") for name in modules)


@pytest.mark.parametrize("agent", ["drqv2", "svea", "dreamerv3"])
def test_a_format_1_file_keeps_its_hash_under_new_names(agent, tmp_path):
    path = V1 / f"{agent}.safetensors"
    weights = Weights.load(path, "policy")
    assert weights.tensors.keys() != safetensors.torch.load_file(path).keys()
    assert aw.load_policy(path).hash == weights.hash == header(path)["hash"]
    weights.save(tmp_path / "saved")
    again = Weights.load(tmp_path / "saved", "policy")
    assert (header(tmp_path / "saved")["format"], again.hash) == (2, weights.hash)
    assert (again.tensors.keys(), again.config) == (weights.tensors.keys(), weights.config)


def test_a_users_agent_keeps_its_names(tmp_path):
    config = {"agent": "mine", "settings": {"target_rate": 0.1}}
    text = json.dumps({"format": 1, "kind": "policy", "config": config, "provenance": {}})
    tensors = {"filter.weight": torch.ones(1), "target.trunk.bias": torch.ones(1)}
    safetensors.torch.save_file(tensors, tmp_path / "w", {"allweather": text})
    weights = Weights.load(tmp_path / "w", "policy")
    assert (weights.tensors, weights.config) == (tensors, config)


def test_a_format_1_run_refuses_a_change_to_a_renamed_setting(tmp_path):
    run = shutil.copytree(V1 / "stopped", tmp_path / "run")
    with pytest.raises(aw.InputError, match=r"tau was 0.01, now 0.5"):
        aw.train("drqv2", "toy-dot", run, preset="debug", env_steps=120, tau=0.5, device="cpu")


def test_a_policy_acts_as_it_did():
    expected = read_json(V2 / "outputs.json")
    policy, env = aw.load_policy(V2 / "dreamerv3.safetensors"), aw.make("toy-dot")
    policy.reset(seed=0)
    actions = [policy.act(env.reset(seed=seed)[0]).tolist() for seed in range(2)]
    assert actions[-1] == pytest.approx(expected["action"], abs=1e-5)
    assert policy.hash == expected["hash"]


def test_a_stopped_run_carries_on(tmp_path):
    run = shutil.copytree(V2 / "stopped", tmp_path / "run")
    before = read_rows(run / "metrics.jsonl")
    settings = {"env_steps": 120, "width": 4, "trunk_width": 4, "tau": 0.02, "device": "cpu"}
    aw.train("svea", "toy-dot", run, preset="debug", **settings)
    after = read_rows(run / "metrics.jsonl")
    assert (len(before), len(after), after[:1]) == (1, 3, before)
    assert read_json(run / "config.json")["format"] == 2
