"""The papers' presets on the manipulation tasks, and the scripted teacher."""

from dataclasses import replace

import gymnasium as gym
import pytest

import allweather as aw
from allweather.agents.setup import Setup
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.core.files import read_json, read_rows
from allweather.data.episodes import EpisodeFile
from allweather.training.loop import Trainer
from allweather.workflows import train

pytestmark = pytest.mark.sims

SHORT = {"env_steps": 24, "episode_steps": 4, "warmup_steps": 4, "updates_per_step": 0.25}
SHORT |= {"first_updates": 0, "batch_size": 2, "log_every": 1, "eval_every": 0, "device": "cpu"}
# The published layers and frames, with fewer units.
ARM = {"iterations": 1, "samples": 32, "elites": 4, "channels": 8, "latent": 32, "width": 32}
DREAMER = {"length": 3, "horizon": 2, "width": 16, "deter": 32, "channels": (4, 4, 4, 8)}
DESK = {"length": 3, "horizon": 2, "width": 16, "depth": 2, "embedding": 16}


@pytest.fixture(scope="module")
def open_envs():
    envs = {}
    yield envs
    for env in envs.values():
        env.close()


@pytest.fixture
def shared_envs(open_envs, monkeypatch):
    """Keeps each simulator open between runs, since building one takes longer than they do."""
    env_factory = Setup.env_factory

    def shared(setup):
        def make():
            key = setup.task.name, setup.config.size, setup.config.fixed_pixels
            if key not in open_envs:
                open_envs[key] = env_factory(setup)()
            env = gym.Wrapper(open_envs[key])
            env.close = lambda: None
            return env

        return make

    monkeypatch.setattr(Setup, "env_factory", shared)


@pytest.mark.parametrize(
    ("agent", "task", "cheaper", "published"),
    [
        ("tdmpc2", "robosuite-door", ARM, {"size": [168, 168], "discount": 0.95}),
        ("tdmpc2", "robosuite-lift", ARM, {"size": [168, 168]}),
        ("belief", "robodesk-tv", DESK, {"alpha": 2, "beta": 0.125, "symmetric": False}),
        ("denoised-mdp", "robodesk-tv", DESK, {"alpha": 2, "beta": 0.125}),
        ("tia", "robodesk-tv", DESK, {"size": [96, 96]}),
        ("ifactor", "robodesk-tv", DESK, {"size": [96, 96]}),
        ("dreamerv3", "robodesk-tv", DREAMER, {"size": [96, 96]}),
    ],
)
@pytest.mark.usefixtures("shared_envs")
def test_a_preset_trains_saves_and_resumes(agent, task, cheaper, published, tmp_path, interrupt):
    options = {"preset": task.split("-")[0], **SHORT, **cheaper}
    interrupt(Trainer, "_round", 3)
    with pytest.raises(KeyboardInterrupt):
        aw.train(agent, task, tmp_path, **options)
    assert (tmp_path / "policy" / "checkpoint.safetensors").exists()
    aw.train(agent, task, tmp_path, **options)

    rows = read_rows(tmp_path / "metrics.jsonl")
    assert [row["env_steps"] for row in rows] == [8, 16, 24]
    assert rows[-1]["updates"] == 2
    config = read_json(tmp_path / "config.json")["config"]
    assert config | published | {"action_repeat": 2} == config
    policy = aw.load_policy(tmp_path)
    policy.reset()
    frames = next(EpisodeFile(tmp_path / "policy" / "replay" / "000000.h5").read())["frames"]
    assert policy.act(frames[0]).shape in [(5,), (7,)]
    fixed = Weights.load(tmp_path / "policy.safetensors", "policy").config["trained"]
    assert fixed["fixed_pixels"] == (agent == "tdmpc2")


@pytest.mark.usefixtures("short_episodes")
def test_a_student_of_the_script_is_scored_by_success_too(tmp_path):
    options = {"preset": "debug", "teacher": "script", "size": 32, "scene": "foreground"}
    plan = train.resolve("distill", "robosuite-lift", tmp_path / "run", env_steps=24, **options)
    (stage,) = plan.stages
    stage = replace(stage, schedule=replace(stage.schedule, envs=1))
    run = train.run(replace(plan, stages=[stage]))
    protocol = {"suites": [], "episodes": 1, "video": False, "out": tmp_path / "e"}
    result = aw.evaluate("robosuite-lift@camera=frontview", run, **protocol)
    assert result.rows[0]["success"] is False
    assert result.score("clean").success == 0
    assert 0 < result.score("clean").baseline == result.rows[-1]["return"]
    page = result.report.read_text()
    assert "Success" in page
    assert "was trained on robosuite-lift, and this is" in page
    with pytest.raises(InputError, match="only for robosuite-door"):
        aw.train("distill", "cartpole-swingup", tmp_path / "other", **options)
