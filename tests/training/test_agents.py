"""The agents that learn from pixels, through `train`."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch

import allweather as aw
from allweather.agents.drqv2 import DrQV2
from allweather.agents.registry import AGENTS as REGISTRY
from allweather.agents.registry import SHIPPED
from allweather.cli import main
from allweather.compute.weights import Weights
from allweather.core.files import read_json, read_rows
from allweather.core.interrupts import SAVE_AND_STOP
from allweather.core.runs import open_run
from allweather.data.episodes import EpisodeFile
from allweather.envs.toy import ToyDot
from allweather.rollout.workers import open_envs
from allweather.training import loop, replay

AGENTS = [name for name in SHIPPED if name not in ("distill", "ftr")]
# Twelve episodes and twelve updates, in which the replay wraps several times.
SHORT = {"env_steps": 60, "episode_steps": 5, "warmup_steps": 10, "replay_rows": 20}
SHORT |= {"log_every": 10, "eval_every": 30}
USUAL = {"preset": "debug", "device": "cpu", **SHORT}


def train(agent, out, task="toy-dot", **options):
    return aw.train(agent, task, out, **USUAL | options)


def checkpoint(run):
    return Weights.load(run / "policy" / "checkpoint.safetensors", "checkpoint")


def stored(run):
    paths = sorted((run / "policy" / "replay").glob("*.h5"))
    return [episode for path in paths for episode in EpisodeFile(path).read()]


def everything(run):
    """Weights, optimiser state, counters, replay and log, less the clock."""
    return {
        "policy": aw.load_policy(run).hash,
        "checkpoint": checkpoint(run).hash,
        "counters": checkpoint(run).config | {"seconds": 0},
        "manifest": read_json(run / "policy" / "replay" / "manifest.json"),
        "replay": [{key: column.tobytes() for key, column in e.items()} for e in stored(run)],
        "log": [row | {"seconds": 0} for row in read_rows(run / "metrics.jsonl")],
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {agent: train(agent, tmp_path_factory.mktemp(agent)) for agent in AGENTS}


class Lever(gym.Env):
    """A channel-first camera beside a joint. An episode terminates on its sixth step."""

    observation_space = gym.spaces.Dict(
        eye=gym.spaces.Box(0, 1, (3, 40, 48)), joint=gym.spaces.Box(-1, 1, (1,))
    )

    def __init__(self, actions="box"):
        self.action_space = {
            "box": gym.spaces.Box(2, 6, (1, 2)),
            "discrete": gym.spaces.Discrete(3, start=4),
            "unbounded": gym.spaces.Box(-np.inf, np.inf, (1,)),
            "multi": gym.spaces.MultiDiscrete([2, 2]),
        }[actions]

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {"cannot be sent": lambda: None}

    def step(self, action):
        self.steps += 1
        print("a chatty environment")
        return self.observe(), float(np.mean(action)), self.steps == 6, False, {"success": True}

    def observe(self):
        return {"eye": np.full((3, 40, 48), self.steps / 51, np.float32), "joint": np.zeros(1)}


@pytest.mark.parametrize("agent", AGENTS)
def test_a_run_is_logged_and_serves_as_a_policy(agent, runs, tmp_path):
    rows = read_rows(runs[agent] / "metrics.jsonl")
    assert [(r["env_steps"], r["updates"]) for r in rows] == [(10 * i, 2 * i) for i in range(1, 7)]
    assert ["eval_return" in row for row in rows] == [False, False, True] * 2
    assert sum(map(len, (e["rewards"] for e in stored(runs[agent])))) == 24
    options = {"suites": ["clean"], "episodes": 2, "video": False}
    both, singly = (
        aw.evaluate("toy-dot", runs[agent], batch=batch, out=tmp_path / str(batch), **options).rows
        for batch in (2, 1)
    )
    assert both == singly


@pytest.mark.parametrize("agent", AGENTS)
def test_a_broken_run_ends_as_an_unbroken_one(agent, runs, tmp_path, interrupt, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", 1)
    interrupt(loop, "save_checkpoint", nth=3)  # after a shard and a log row are written
    interrupt(loop, "train_step", nth=10)
    interrupt(replay.Shards, "prune", nth=8)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            train(agent, tmp_path)
    assert everything(train(agent, tmp_path)) == everything(runs[agent])


def test_a_run_that_is_told_to_save_and_stop_loses_no_round(runs, tmp_path):
    SAVE_AND_STOP.set()
    try:
        for rounds in (1, 2, 3):
            with pytest.raises(KeyboardInterrupt):
                train("drqv2", tmp_path)
            assert checkpoint(tmp_path).config["rounds"] == rounds
    finally:
        SAVE_AND_STOP.clear()
    assert checkpoint(train("drqv2", tmp_path)).hash == checkpoint(runs["drqv2"]).hash


@pytest.mark.parametrize(
    ("agent", "signals"),
    [
        ("drqv2", [signal.SIGKILL]),
        *(
            pytest.param(agent, [signal.SIGKILL, signal.SIGTERM] * 2, marks=pytest.mark.slow)
            for agent in AGENTS
        ),
    ],
)
def test_a_run_with_a_worker_survives_being_killed(agent, signals, tmp_path):
    steps, rng = 60 + 100 * len(signals), random.Random(0)
    line = f"train {agent} --task toy-dot --suite vdcs --workers 1"
    for name, value in (USUAL | {"env_steps": steps}).items():
        line += f" --{name.replace('_', '-')} {value}"
    command = [sys.executable, "-m", "allweather", *line.split(), "--out", f"{tmp_path}/broken"]
    options = {"env": os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}}
    for number, kill in enumerate(signals, start=1):
        with subprocess.Popen(command, **options) as process:
            while len(read_rows(tmp_path / "broken" / "metrics.jsonl")) < 3 * number:
                assert process.poll() is None
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.1))
            process.send_signal(kill)
            assert process.wait() in (130, -signal.SIGKILL)
    assert main(command[3:]) == 0
    whole = train(agent, tmp_path / "whole", env_steps=steps, suite="vdcs")
    assert everything(tmp_path / "broken") == everything(whole)


def test_a_row_holds_the_action_and_the_reward_that_led_to_its_frame(tmp_path):
    run = train("drqv2", tmp_path, Lever, env_steps=24, episode_steps=9, max_steps=9)
    for episode in stored(run):
        assert episode["frames"][:, 0, 0, 0].tolist() == [0, 5, 10, 15, 20, 25, 30]
        assert episode["terminated"].tolist() == [False] * 6 + [True]
        assert episode["rewards"][1:] == pytest.approx(4 + 2 * episode["actions"][1:].mean(1))
        assert (episode["rewards"][0], episode["actions"][0].any()) == (0, False)


def test_a_time_limit_is_no_termination(runs):
    assert not any(episode["terminated"].any() for episode in stored(runs["drqv2"]))


@pytest.mark.parametrize(("agent", "actions"), [("tdmpc2", "box"), ("dreamerv3", "discrete")])
def test_on_a_users_environment(agent, actions, tmp_path):
    own = {"env_kwargs": {"actions": actions}, "max_steps": 9}
    options = {"size": 24, "env_steps": 24, "episode_steps": 9, "suite": "rain", "envs": 2}
    run = train(agent, tmp_path / "run", Lever, **options, **own)
    assert read_rows(run / "metrics.jsonl")[-1]["eval_success"] == 1
    env, policy = Lever(actions), aw.load_policy(run)
    assert env.action_space.contains(policy.act(env.reset()[0]))
    result = aw.evaluate(Lever, run, episodes=1, video=False, out=tmp_path / "scores", **own)
    assert 12 <= result.score("vdcs").mean.value <= 36
    with pytest.raises(aw.InputError, match="trained on images of shape"):
        aw.evaluate("toy-dot", run, out=tmp_path / "other")
    if agent == "dreamerv3":
        picture = aw.imagine(run, tmp_path / "a.png", task=Lever, context=2, **own)
        assert picture.exists()


@pytest.mark.parametrize(
    ("agent", "task", "options", "message"),
    [
        ("drqv2", Lever, {"env_kwargs": {"actions": "discrete"}}, "dreamerv3 takes both"),
        ("dreamerv3", Lever, {"env_kwargs": {"actions": "unbounded"}}, "bounded Box"),
        ("dreamerv3", Lever, {"env_kwargs": {"actions": "multi"}}, "bounded Box"),
        ("drqv2", Lever, {"scene": "foreground"}, "only the scene that it draws"),
        ("svea", "toy-dot", {"preset": "default", "size": 32}, "at least 45 px"),
        ("drqv2", "toy-dot", {"env_steps": 10**12, "replay_rows": 10**11}, "Lower --replay-rows"),
        ("drqv2", "toy-dot", {"discount": 2.0}, r"discount must be a number in \[0, 1\]"),
        ("drqv2", "toy-dot", {"batch_size": 0}, "batch_size must be"),
        ("drqv2", "toy-dot", {"kernels": (3,)}, "as many strides"),
        ("drqv2", "toy-dot", {"minutes": -1}, "minutes must be"),
        ("drqv2", "toy-dot", {"widht": 3}, "Did you mean width"),
        ("drqv2", "toy-dot", {"adapter_output": "restored"}, "needs an adapter"),
        ("dreamerv3", "toy-dot", {"deter": 12}, "multiples of 8"),
        ("tdmpc2", "toy-dot", {"elites": 99}, "elites must be"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(agent, task, options, message, tmp_path):
    with pytest.raises(aw.InputError, match=message):
        train(agent, tmp_path / "run", task, **options)
    assert not (tmp_path / "run").exists()


def test_a_second_process_is_refused(tmp_path):
    with open_run(tmp_path, "train", {}, {}), ThreadPoolExecutor() as pool:
        refusal = pool.submit(train, "drqv2", tmp_path).exception()
    assert "Another process" in str(refusal)


@pytest.mark.parametrize("fault", ["nan weights", "nan loss", "disk"])
def test_a_fault_leaves_the_last_good_checkpoint(fault, runs, tmp_path, monkeypatch):
    learn, save = DrQV2.learn, loop.save_checkpoint

    def diverge(self, batch, phase):
        factor = np.nan if self.counters.updates > 4 else 1
        if fault == "nan weights":
            return learn(self, batch | {"rewards": factor * batch["rewards"]}, phase)
        return {name: factor * value for name, value in learn(self, batch, phase).items()}

    def fill_disk(*args, **counters):
        if counters["updates"] > 4:
            monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(errno.ENOSPC)))
        save(*args, **counters)

    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", 1)
    monkeypatch.setattr(
        *(DrQV2, "learn", diverge) if fault != "disk" else (loop, "save_checkpoint", fill_disk)
    )
    with pytest.raises((aw.AllweatherError, OSError), match=r"diverged|28"):
        train("drqv2", tmp_path)
    assert checkpoint(tmp_path).config["updates"] == 4
    monkeypatch.undo()
    assert everything(train("drqv2", tmp_path)) == everything(runs["drqv2"])


def test_a_budget_in_minutes(tmp_path):
    run = train("drqv2", tmp_path, env_steps=10**9, minutes=0.005)
    *_, last = read_rows(run / "metrics.jsonl")
    assert last["seconds"] >= 0.3
    assert "eval_return" in last
    assert checkpoint(run).config["env_steps"] == last["env_steps"]


def test_behind_an_adapter_from_an_earlier_runs_weights(runs, tmp_path):
    adapter = aw.Adapter.load(lambda frames: 255 - frames)
    frozen = {"rate": 0.0, "tau": 0.0, "env_steps": 10, "workers": 1}
    run = train("drqv2", tmp_path / "a", init=runs["drqv2"], adapter=adapter, **frozen)
    assert checkpoint(run).part("net").hash == checkpoint(runs["drqv2"]).part("net").hash
    assert np.median(stored(run)[0]["frames"][..., 0]) == 255 - 26
    alone = train("drqv2", tmp_path / "b", init=runs["drqv2"] / "policy.safetensors", rate=0.0)
    assert aw.load_policy(alone).hash == aw.load_policy(runs["drqv2"]).hash
    for agent, options, message in [("svea", {}, "by drqv2"), ("drqv2", {"width": 8}, "shape")]:
        with pytest.raises(aw.InputError, match=message):
            train(agent, tmp_path / "c", init=runs["drqv2"], **options)
    assert not (tmp_path / "c").exists()


def test_a_policy_trained_behind_a_mask_is_one_for_the_foreground(tmp_path):
    options = {"adapter": "dmc", "suite": "vdcs", "episode_steps": 3, "eval_every": 0}
    run = train("svea", tmp_path, "cartpole-swingup", env_steps=24, warmup_steps=2, **options)
    assert aw.load_policy(run).spec == aw.PolicySpec(
        "cartpole-swingup", (84, 84), "foreground", 3, 8
    )
    assert np.median(stored(run)[0]["frames"]) == 0


def test_harden_takes_a_run(runs, tmp_path):
    options = {"minutes": 0.02, "episodes": 1, "video": False}
    result = aw.harden("toy-dot", runs["dreamerv3"], out=tmp_path, **options)
    assert result.rows[-1]["adapter_output"] == "restored"


def test_tensorboard_has_each_row_once(tmp_path, interrupt):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    interrupt(loop, "train_step", nth=7)
    with pytest.raises(KeyboardInterrupt):
        train("drqv2", tmp_path, tensorboard=True)
    rows = read_rows(train("drqv2", tmp_path, tensorboard=True) / "metrics.jsonl")
    events = EventAccumulator(str(tmp_path / "tensorboard" / "policy")).Reload().Scalars("return")
    assert [event.step for event in events] == [row["env_steps"] for row in rows]
    assert [event.value for event in events] == pytest.approx([row["return"] for row in rows])


def test_workers_know_registered_tasks_and_tell_of_faults(capfd):
    class Fragile(ToyDot):
        def step(self, action):
            print("a chatty environment")
            return os._exit(7) if action[0] else super().step(action)

    aw.register_task("fragile-dot", Fragile)
    with open_envs(lambda: aw.make("fragile-dot"), 2, workers=1) as envs:
        for seed, env in enumerate(envs):
            assert np.array_equal(env.reset(seed=seed)[0], aw.make("toy-dot").reset(seed=seed)[0])
        with pytest.raises(aw.InputError, match="finite"):
            envs[0].step(np.full(2, np.nan))
        assert envs[0].step(np.zeros(2))[1] > 0
        with pytest.raises(aw.AllweatherError, match="died with status 7"):
            envs[1].step(np.ones(2))


@pytest.mark.parametrize("name", ["toy-dot", "Mine", "mine-v0", 3])
def test_bad_names_for_a_task(name):
    with pytest.raises(aw.InputError, match="A task's name"):
        aw.register_task(name, ToyDot)


def test_an_installed_package_offers_an_agent(tmp_path, monkeypatch):
    (tmp_path / "their_agent.py").write_text(
        "import allweather as aw\nfrom allweather.agents import drqv2\n"
        "aw.register_agent('theirs', drqv2.DrQV2, drqv2.PRESETS)\n"
    )
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info" / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info" / "entry_points.txt").write_text(
        "[allweather.agents]\ntheirs = their_agent\n"
    )
    with monkeypatch.context() as installed:
        installed.syspath_prepend(tmp_path)
        line = "train theirs --task toy-dot --preset debug --env-steps 40 --out"
        assert main([*line.split(), str(tmp_path / "run")]) == 0
    del REGISTRY["theirs"]
    with pytest.raises(aw.InputError, match="import the module that registers it"):
        aw.load_policy(tmp_path / "run")


def test_the_report_pools_seeds_and_nothing_else(runs, tmp_path):
    from allweather.reporting.curves import find_curves, group_curves

    def fake(name, points, **changes):
        saved = read_json(runs["drqv2"] / "config.json")
        saved["config"] |= changes
        rows = [
            {"stage": "policy", "seconds": 1, "env_steps": s, "eval_return": r} for s, r in points
        ]
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(saved))
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))

    fake("a", [(10, 0), (30, 4), (50, 9)])
    fake("b", [(10, 2), (20, 8), (30, 6)], seed=1)
    fake("c", [(10, 1)], suite="<b>$x")
    odd, pooled = group_curves(find_curves([tmp_path, tmp_path / "a"]))
    assert (odd.label, pooled.label) == ("drqv2, suite <b>$x", "drqv2, suite clean")
    assert [part.tolist() for part in pooled.pooled()] == [[10, 20, 30], [[0, 2, 4], [2, 8, 6]]]
    for _ in range(2):
        assert main(["report", str(tmp_path), "--out", str(tmp_path)]) == 0
    assert "&lt;b&gt;$x" in (tmp_path / "report.html").read_text()
    (tmp_path / "report.html").write_text("an evaluation")
    with pytest.raises(aw.InputError, match="comes from other work"):
        aw.report(tmp_path, tmp_path)
    with pytest.raises(aw.InputError, match="No training run"):
        aw.report(runs["drqv2"] / "policy", tmp_path / "page")


def test_imagining_sees_only_the_context_and_repeats_the_actions(runs, tmp_path, monkeypatch):
    from allweather.agents.dreamerv3.model import Net

    calls, open_loop = [], Net.open_loop
    monkeypatch.setattr(Net, "open_loop", lambda *args: calls.append(args[1:]) or open_loop(*args))
    adapter = aw.Adapter.load(lambda frames: 255 - frames)
    aw.imagine(runs["dreamerv3"], tmp_path / "a.png", adapter=adapter, context=3, horizon=4)
    (clean, corrupted, adapted), actions = zip(*calls, strict=True)
    assert (clean.shape, actions[0].shape) == ((1, 3, 32, 32, 3), (1, 7, 2))
    assert not torch.equal(clean, corrupted)
    assert torch.equal(adapted, 255 - corrupted)
    assert torch.equal(actions[0], actions[2])
    assert actions[0][0].any(1).tolist() == [False] + [True] * 6
    with pytest.raises(aw.InputError, match="no decoder"):
        aw.imagine(runs["tdmpc2"], tmp_path / "b.png")


@pytest.mark.gpu
@pytest.mark.parametrize("agent", AGENTS)
def test_on_a_gpu(agent, tmp_path, interrupt):
    interrupt(loop, "train_step", nth=10)
    with pytest.raises(KeyboardInterrupt):
        train(agent, tmp_path, device="cuda")
    run = train(agent, tmp_path, device="cuda")
    frame = aw.make("toy-dot").reset(seed=0)[0]
    for device in ("cpu", "cuda"):
        assert np.abs(aw.load_policy(run, device=device).act(frame)).max() <= 1
