"""`probe`, and training on stored episodes."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import allweather as aw
from allweather.agents.factored.belief import Belief
from allweather.agents.factored.model import FactoredModel
from allweather.cli import main
from allweather.core.files import read_json, read_rows
from allweather.data.episodes import EpisodeFile
from allweather.envs.toy import DOT
from allweather.training import loop

QUICK = {"frames": 100, "episode_steps": 8}


def train(agent, out, task="toy-dot", **options):
    usual = {"preset": "debug", "device": "cpu", "eval_every": 0}
    usual |= {} if "data" in options else {"env_steps": 60}
    return aw.train(agent, task, out, **usual | options)


def first_episode(run):
    return next(EpisodeFile(min((run / "policy" / "replay").glob("*.h5"))).read())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("<b>belief")
    return train("belief", folder, suite="video-diverse", guide="simulator")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path, options = tmp_path_factory.mktemp("data") / "toy.h5", {"episode_steps": 9, "size": 40}
    return aw.collect("toy-dot", "random", path, frames=100, tuples="video-diverse", **options)


class Blinker(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Box(0, 4, (1,))

    def __init__(self, state=None):
        self.state = state

    def reset(self, *, seed=None, options=None):
        return self.step([0])[::4]

    def step(self, action):
        frame, info = np.zeros((16, 16, 3), np.uint8), {}
        frame[:8] = 60 * action[0]
        if self.state:
            info["state"] = [action[0]] if self.state is True else self.state
        return frame, 0.0, False, False, info


def upper_half(obs, info):
    return np.arange(256).reshape(16, 16) < 128


def test_the_command_writes_the_table_the_picture_and_the_clip(run, tmp_path, capsys):
    line = f"probe {run} --suite video-diverse+vdcs --frames 100 --episode-steps 8 --baselines"
    assert main([*line.split(), "--out", str(tmp_path)]) == 0
    scores = read_json(tmp_path / "probe.json")
    assert list(scores) == [
        "state",
        "noise",
        "untrained state",
        "untrained noise",
        "pixels",
        "chance",
    ]
    assert all(list(row) == ["state", "distractor", "mode"] for row in scores.values())
    assert f"{scores['chance']['mode']:.2f}" in capsys.readouterr().out
    assert Image.open(tmp_path / "clip.webp").n_frames == 9
    page = (tmp_path / "report.html").read_text()
    assert "observation, rebuilt, state image, noise image" in page
    assert "&lt;b&gt;belief" in page


def test_a_latent_that_holds_the_positions_scores_only_on_them(run, tmp_path, monkeypatch):
    def beliefs(self, frames, actions):
        axis, found = torch.arange(32.0), []
        for channel in (0, 2):  # the dot is red, and the goal is blue
            blob = (frames[..., channel].float() - frames[..., 2 - channel]).clamp(min=20) - 20
            found += [(blob.sum(d) * axis).sum(-1) / (blob.sum((2, 3)) + 1) for d in (2, 3)]
        return {"state": torch.stack(found, dim=-1)}

    monkeypatch.setattr(FactoredModel, "beliefs", beliefs)
    scores = aw.probe(run, tmp_path, frames=400, episode_steps=4, policy="random")
    assert scores["state"]["state"] > 0.95
    assert scores["state"]["distractor"] < 0.1


def test_a_probe_repeats_under_its_seed_on_clips_that_training_never_saw(run, tmp_path):
    first, again, other = (
        aw.probe(run, tmp_path / name, seed=seed, **QUICK)
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert first == again != other
    clips = aw.make("toy-dot", "video-diverse", split="test").unwrapped._change.clips
    assert read_json(tmp_path / "a" / "probe-config.json")["config"]["clips"] == clips.hash
    with pytest.raises(aw.InputError, match="overwrite"):
        aw.probe(run, tmp_path / "a", **QUICK)


def test_the_distractor_is_the_clip_alone():
    env = aw.make("walker-walk", "video-uniform", size=16, state=True)
    shown = []
    for action in (-1, 1):
        env.reset(seed=0)
        shown.append([env.step(np.full(6, action)) for _ in range(5)][-1][::4])
    (frame, info), (other_frame, other) = shown
    assert not np.array_equal(frame, other_frame)
    assert np.array_equal(info["background"], other["background"])
    assert np.abs(info["background"][0, 0] - frame[:2, :2].mean((0, 1))).max() <= 1


@pytest.mark.parametrize(
    ("agent", "latent"), [("dreamerv3", "state"), ("tdmpc2", "state"), ("drqv2", "pixels")]
)
def test_other_agents_have_one_latent_or_none(agent, latent, tmp_path, caplog):
    run = train(agent, tmp_path / "run", suite="video-hard")
    scores = aw.probe(run, tmp_path, policy="random", **QUICK)
    assert {name: list(row) for name, row in scores.items()} == {
        latent: ["state", "distractor"],
        "chance": ["state", "distractor"],
    }
    assert ("has no latent" in caplog.text) == (latent == "pixels")


def test_on_a_users_environment(tmp_path, caplog):
    own = {"max_steps": 9, "masks": upper_half}
    run = train("belief", tmp_path / "run", Blinker, size=32, guide="simulator", **own)
    assert first_episode(run)["masks"][0].mean(1).tolist() == [1] * 16 + [0] * 16
    options = {"task": Blinker, **QUICK, **own}
    assert list(aw.probe(run, tmp_path / "a", suite="vdcs", **options)["state"]) == ["mode"]
    assert "does not expose its state" in caplog.text
    assert aw.probe(run, tmp_path / "b", **options)["chance"] == {}
    told = aw.probe(run, tmp_path / "c", env_kwargs={"state": True}, **options)
    assert told["state"]["state"] > 0.5
    with pytest.raises(aw.InputError, match="array of finite numbers"):
        aw.probe(run, tmp_path / "d", env_kwargs={"state": "on"}, **options)
    with pytest.raises(aw.InputError, match="Name it with --task"):
        aw.probe(run, tmp_path / "e")
    with pytest.raises(aw.InputError, match="environment of your own"):
        aw.probe(run, tmp_path / "e", task="toy-dot")


def test_an_adapter_stands_between_the_suite_and_the_agent(run, tmp_path):
    blind = aw.Adapter.load(np.zeros_like)
    aw.probe(run, tmp_path, adapter=blind, **QUICK)
    assert not np.asarray(Image.open(tmp_path / "picture.png"))[24:152, 6:134].any()


def test_an_adapter_can_guide(tmp_path):
    options = {"size": 96, "episode_steps": 2, "env_steps": 4, "warmup_steps": 1}
    episode = first_episode(train("belief", tmp_path, "walker-walk", guide="dmc", **options))
    found = aw.Adapter.load("dmc").outputs(episode["frames"]).mask > 0.5
    assert 0.02 < episode["masks"].mean() < 0.2
    assert (episode["masks"] != found).mean() < 1e-3


@pytest.mark.parametrize("agent", ["belief", "dreamerv3"])
def test_offline_training_resumes_exactly(agent, data, tmp_path, interrupt, monkeypatch, caplog):
    monkeypatch.setattr(loop, "ROUND_UPDATES", 4)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", 1)
    options = {"data": data, "updates": 10, "eval_every": 1}
    whole = train(agent, tmp_path / "whole", **options)
    interrupt(loop, "train_step", nth=7)
    with pytest.raises(KeyboardInterrupt):
        train(agent, tmp_path / "broken", **options)
    broken = train(agent, tmp_path / "broken", **options)
    assert aw.load_policy(broken).hash == aw.load_policy(whole).hash
    rows = read_rows(broken / "metrics.jsonl")
    assert [(r["env_steps"], r["updates"], "eval_return" in r) for r in rows] == [
        (0, 4, False),
        (0, 8, False),
        (0, 10, True),
    ]
    assert list(aw.probe(whole, tmp_path / "probe", data=data)["state"]) == ["state", "distractor"]
    assert "trained on these episodes" in caplog.text
    assert "Only 3 episodes are held out" in caplog.text


def test_offline_frames_are_the_corrupted_ones_with_their_masks(data, tmp_path, monkeypatch):
    batches = []
    monkeypatch.setattr(Belief, "learn", lambda _, batch, phase: batches.append(batch) or {})
    run = train("belief", tmp_path, data=data, updates=1, guide="simulator", batch_size=32)
    frames, masks = batches[0]["frames"].float(), batches[0]["masks"]
    assert masks[(frames - 255 * torch.tensor(DOT)).abs().amax(-1) < 10].all()
    assert frames[~masks].std(0).min() > 20  # the discs
    assert read_json(run / "config.json")["config"]["beta"] == 0.25


@pytest.mark.parametrize(
    ("agent", "task", "options", "message"),
    [
        ("belief", "toy-dot", {"size": 48}, "32, 64 or 96 px"),
        ("belief", "toy-dot", {"guide": "nothing"}, "nothing"),
        ("belief", "toy-dot", {"guide": "simulator", "composition": "mask"}, "gives the mask"),
        ("belief", Blinker, {"guide": "simulator", "masks": "none"}, "no masks to guide"),
        ("ifactor", "toy-dot", {"deter": (8, 8)}, "deter must be a list of 4"),
        ("denoised-mdp", "toy-dot", {"deter": (8, 8, 8)}, "or three each"),
        ("belief", "toy-dot", {"updates": 5}, "budget with `data`"),
        ("belief", "walker-walk", {"data": True}, "episodes of toy-dot"),
        ("belief", "toy-dot", {"data": True, "suite": "vdcs"}, "fixes the frames"),
        ("belief", "toy-dot", {"data": True, "env_steps": 9}, "Leave out env_steps"),
        ("belief", "toy-dot", {"data": True, "length": 999}, "Collect more frames"),
        ("belief", "toy-dot", {"data": "missing.h5"}, "no episode file"),
    ],
)
def test_bad_input_to_training(agent, task, options, message, data, tmp_path):
    options = options | ({"data": data} if options.get("data") is True else {})
    with pytest.raises(aw.InputError, match=message):
        train(agent, tmp_path / "run", task, **options)
    assert not (tmp_path / "run").exists()


def test_bad_input_to_a_probe(run, data, tmp_path):
    few = aw.collect("toy-dot", "random", tmp_path / "few.h5", frames=10)
    for source, options, message in [
        (tmp_path, {}, "holds no policy"),
        (run, {"frames": 10**9}, "frames must be"),
        (run, {"data": data, "suite": "vdcs"}, "fixes the episodes"),
        (run, {"data": few}, "needs 8 episodes"),
        (run, {"task": "walker-walk"}, "made for toy-dot"),
    ]:
        with pytest.raises(aw.InputError, match=message):
            aw.probe(source, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
