"""The papers' presets on the manipulation tasks, and the scripted teacher."""

import pytest

import allweather as aw
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.core.files import read_json, read_rows
from allweather.training.loop import Trainer

pytestmark = pytest.mark.sims

SHORT = {"env_steps": 24, "episode_steps": 4, "warmup_steps": 4, "updates_per_step": 0.25}
SHORT |= {"first_updates": 0, "batch_size": 2, "log_every": 1, "eval_every": 0, "device": "cpu"}
DESK = {"length": 3, "horizon": 2}


@pytest.mark.parametrize(
    ("agent", "task", "cheaper", "published"),
    [
        ("tdmpc2", "robosuite-door", {"iterations": 1}, {"size": [168, 168], "discount": 0.95}),
        ("tdmpc2", "robosuite-lift", {"iterations": 1}, {"size": [168, 168]}),
        ("belief", "robodesk-tv", DESK, {"alpha": 2, "beta": 0.125, "symmetric": False}),
        ("denoised-mdp", "robodesk-tv", DESK, {"alpha": 2, "beta": 0.125}),
        ("tia", "robodesk-tv", DESK, {"size": [96, 96]}),
        ("ifactor", "robodesk-tv", DESK, {"size": [96, 96]}),
        ("dreamerv3", "robodesk-tv", DESK, {"size": [96, 96]}),
    ],
)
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
    assert policy.act(aw.make(task, size=policy.spec.size).reset(seed=0)[0]).shape in [(5,), (7,)]
    fixed = Weights.load(tmp_path / "policy.safetensors", "policy").config["trained"]
    assert fixed["fixed_pixels"] == (agent == "tdmpc2")


@pytest.mark.usefixtures("short_episodes")
def test_a_student_of_the_script_is_scored_by_success_too(tmp_path):
    options = {"preset": "debug", "teacher": "script", "size": 32, "scene": "foreground"}
    run = aw.train("distill", "robosuite-lift", tmp_path / "run", env_steps=96, **options)
    result = aw.evaluate(
        "robosuite-lift@camera=frontview", run, suites=[], episodes=1, out=tmp_path / "e"
    )
    assert result.rows[0]["success"] is False
    assert result.score("clean").success == 0
    assert 0 < result.score("clean").baseline == result.rows[-1]["return"]
    page = result.report.read_text()
    assert "Success" in page
    assert "was trained on robosuite-lift, and this is" in page
    with pytest.raises(InputError, match="script only for robosuite-door"):
        aw.train("distill", "cartpole-swingup", tmp_path / "other", **options)
