"""The checks that take minutes: `make test-slow`."""

import hashlib
from pathlib import Path

import pytest

import allweather as aw
from allweather.core.files import read_rows
from allweather.envs import toy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def kept(pytestconfig):
    """A folder in which runs carry on after an interruption, until the source changes."""
    source = sorted(Path(aw.__file__).parent.rglob("*.py"))
    version = hashlib.sha256(b"".join(path.read_bytes() for path in source)).hexdigest()[:12]
    return pytestconfig.rootpath / "runs" / "slow" / version


def toy_score(run, suite="clean"):
    """The normalised return on episodes that training never met."""
    options = {"suites": [suite], "episodes": 100, "seed": 2026, "video": False}
    result = aw.evaluate("toy-dot", run, out=run / "scores", **options)
    return toy.normalise(result.score(suite).mean.value)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("agent", ["drqv2", "svea", "tdmpc2", "dreamerv3"])
def test_a_backbone_learns_toy_dot(agent, seed, kept):
    options = {"preset": "small", "seed": seed, "minutes": 20, "device": "cpu"}
    assert toy_score(aw.train(agent, "toy-dot", kept / f"{agent}-{seed}", **options)) >= 0.8


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "agent", ["sac", "drq", "soda", "pad", "srm", "sgqn", "simgrl", "smg", "q2"]
)
def test_a_baseline_learns_toy_dot(agent, seed, kept):
    options = {"preset": "small", "seed": seed, "device": "cpu"}
    assert toy_score(aw.train(agent, "toy-dot", kept / f"{agent}-{seed}", **options)) >= 0.8


def test_ftr_beats_its_bare_policy_before_a_video(kept):
    options = {"preset": "small", "device": "cpu"}
    base = aw.train("drqv2", "toy-dot", kept / "base", scene="foreground", **options)
    run = aw.train("ftr", "toy-dot", kept / "ftr", base=base, suite="video-hard", **options)
    assert toy_score(run, "video-hard") > toy_score(base, "video-hard") + 0.2


@pytest.mark.parametrize("agent", ["belief", "denoised-mdp", "tia", "ifactor"])
def test_a_factored_world_model_learns_toy_dot(agent, kept):
    options = {"preset": "small", "minutes": 30, "device": "cpu"}
    assert toy_score(aw.train(agent, "toy-dot", kept / f"{agent}-0", **options)) >= 0.8


@pytest.mark.parametrize("seed", [0, 1])
def test_a_guided_belief_learns_among_distractors_and_leaves_them_to_the_noise(seed, kept):
    options = {"preset": "small", "seed": seed, "minutes": 45, "device": "cpu"}
    options |= {"suite": "video-diverse", "guide": "simulator"}
    run = aw.train("belief", "toy-dot", kept / f"guided-{seed}", **options)
    assert toy_score(run, "video-diverse") >= 0.7
    scores = aw.probe(run, run / "probe", policy="random", overwrite=True)
    assert scores["state"]["state"] >= 0.9
    assert scores["state"]["distractor"] < scores["noise"]["distractor"]


@pytest.mark.parametrize(
    ("task", "least"),
    [
        ("cartpole-swingup", 830),
        ("finger-spin", 890),
        ("finger-turn-hard", 790),
        ("hopper-stand", 880),
        ("hopper-hop", 140),
        ("cheetah-run", 660),
        ("walker-walk", 880),
        ("walker-run", 660),
        ("walker-stand", 890),
    ],
)
def test_the_shipped_weights(task, least, tmp_path):
    floors = {"clean": 0.95, "vdcs": 0.92, "motion_blur": 0.75, "video-hard": 0.75}
    options = {"suites": list(floors), "episodes": 50, "seed": 2026, "video": False}
    result = aw.evaluate(task, "reference", "dmc", out=tmp_path, **options)
    assert result.score("clean").mean.value >= least
    assert result.score("vdcs").recovery.value < 0.9
    for suite, floor in floors.items():
        assert result.score(suite, adapted=True).recovery.value >= floor, suite


@pytest.mark.sims
def test_the_shipped_weights_for_lift(tmp_path):
    options = {"suites": ["vdcs"], "episodes": 100, "seed": 2026, "metric": "success"}
    result = aw.evaluate("robosuite-lift", "reference", "robosuite", out=tmp_path, **options)
    assert result.score("clean").mean.value >= 0.95
    assert result.score("vdcs").mean.value < 0.5
    assert result.score("vdcs", adapted=True).recovery.value >= 0.95


def test_harden_in_five_minutes(tmp_path):
    result = aw.harden("walker-walk", "reference", minutes=5, episodes=20, out=tmp_path)
    assert result.score("vdcs", adapted=True).recovery.value >= 0.9


def test_the_paper_preset_learns(tmp_path):
    data = aw.collect("walker-walk", "reference", tmp_path / "frames.h5")
    aw.fit(data, tmp_path / "fit", preset="paper", steps=200, batch_size=4, rate=3e-3)
    first, *_, last = read_rows(tmp_path / "fit" / "metrics.jsonl")
    assert last["mask_iou"] > first["mask_iou"] + 0.5


def test_distill_learns_cartpole(tmp_path):
    settings = {"env_steps": 320_000, "teacher_share": 0.5, "teacher_discount": 0.99}
    run = aw.train(
        "distill", "cartpole-swingup", tmp_path, scene="foreground", teacher_n_step=5, **settings
    )
    result = aw.evaluate("cartpole-swingup", run, suites=["clean"], out=tmp_path / "scores")
    assert result.score("clean").mean.value > 800
