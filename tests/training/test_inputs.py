"""A run is neither carried on nor handed back once what it read has changed."""

import shutil

import gymnasium as gym
import numpy as np
import pytest

import allweather as aw
from allweather.agents import drqv2
from allweather.agents.registry import AGENTS
from allweather.compute.weights import Weights, shipped_files
from allweather.corruptions.operators import OPERATORS


def train(folder, agent="drqv2", task="toy-dot", **options):
    return aw.train(agent, task, folder, preset="debug", **{"env_steps": 8} | options)


def with_agent(value, folder, monkeypatch):
    class Mine(drqv2.DrQV2):
        def update(self, batch, progress):
            return super().update(batch, progress * value)

    monkeypatch.setitem(AGENTS, "mine", "")
    aw.register_agent("mine", Mine, drqv2.PRESETS)
    return {"agent": "mine"}


def with_environment(value, folder, monkeypatch):
    def factory():
        return gym.wrappers.TransformReward(aw.make("toy-dot"), lambda reward: reward + value)

    return {"task": factory, "max_steps": 10}


def with_operator(value, folder, monkeypatch):
    def helper(severity):
        return value if severity > 0.8 else 1  # the suite's own hash tries 0.7

    monkeypatch.setitem(OPERATORS, "mine", None)
    aw.register_operator("mine", lambda frame, severity, rng: frame / helper(severity))
    return {"suite": "mine@0.9"}


def with_restorer(value, folder, monkeypatch):
    return {"adapter": aw.Adapter.load(lambda frame: frame // value)}


def with_teacher(value, folder, monkeypatch):
    run = train(folder / f"teacher-{value}", "distill", seed=value)
    teacher = shutil.copy(run / "teacher.safetensors", folder / "teacher.safetensors")
    return {"agent": "distill", "teacher": teacher}


def with_guide(value, folder, monkeypatch):
    source = sorted(shipped_files("adapters").values())[0]
    weights = Weights.load(source, "adapter")
    max(weights.tensors.values(), key=lambda tensor: tensor.numel()).mul_(value)
    weights.save(folder / "guide.safetensors")
    return {"agent": "belief", "guide": folder / "guide.safetensors"}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (with_agent, "the code of the agent mine"),
        (with_environment, "the environment"),
        (with_operator, "the code of the suite"),
        (with_restorer, "the restorer"),
        (with_teacher, "the teacher"),
        (with_guide, "the guide"),
    ],
)
def test_a_changed_input_is_refused_and_the_same_one_reused(tmp_path, monkeypatch, make, named):
    def run(value):
        folder = train(tmp_path / "run", **make(value, tmp_path, monkeypatch))
        return (folder / "policy.safetensors").stat().st_mtime_ns

    first = run(1)
    with pytest.raises(aw.InputError, match=f"before {named} changed"):
        run(2)
    assert run(1) == first


def test_a_data_file_cannot_name_code_to_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suite = f"{__name__}:blank"
    aw.collect("toy-dot", "random", "frames.h5", frames=60, tuples=suite)
    options = {"preset": "debug", "data": "frames.h5", "updates": 1}
    with pytest.raises(aw.InputError, match=r"which imports .*:blank.*--suite"):
        aw.train("drqv2", "toy-dot", "run", **options)
    run = aw.train("drqv2", "toy-dot", "run", suite=suite, **options)
    with pytest.raises(aw.InputError, match=r"which imports .*:blank.*--suite"):
        aw.probe(run)


def blank(frame, severity, rng):
    return np.zeros_like(frame)
