"""Evaluating, collecting and hardening in a user's own environment."""

import runpy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import allweather as aw
from allweather.cli import main
from allweather.core.files import read_rows
from allweather.core.seeds import episode_seed
from allweather.data.episodes import EpisodeFile
from allweather.envs.make import find_task
from allweather.envs.task import EnvConfig
from allweather.reporting import evaluation_clips

SOURCE = '''
import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Chase(gym.Env):
    """Pays -1 a step, and -2 for not naming the side of a red square. The seed sets the length."""

    alive = 0

    def __init__(self, side=16, robot=False, noisy=False, endless=False):
        Chase.alive += 1
        self.side, self.robot, self.noisy, self.endless = side, robot, noisy, endless
        self.action_space = spaces.Discrete(2)
        self.observation_space = front = spaces.Box(0, 255, (side, side, 3), np.uint8)
        if robot:
            wrist = spaces.Box(0, 1, (3, side // 2, side // 2))
            self.observation_space = spaces.Dict(front=front, wrist=wrist, arm=spaces.Box(0, 9))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.misses = 4 + seed % 3, 0
        return self.observe(), {}

    def step(self, action):
        assert type(action) is int
        missed = action != self.goal
        self.left, self.misses = self.left - 1, self.misses + missed
        ended = self.left == 0 and not self.endless
        info = {"is_success": self.misses == 0} if ended else {}
        return self.observe(), -1 - missed, ended, False, info

    def observe(self):
        self.goal, quarter = int(self.np_random.integers(2)), self.side // 4
        frame = np.full((self.side, self.side, 3), 90, np.uint8)
        if self.noisy:
            frame = self.np_random.integers(0, 150, frame.shape, np.uint8)
        frame[quarter : 2 * quarter, (1 + self.goal) * quarter :][:, :quarter] = 255, 0, 0
        if not self.robot:
            return frame
        wrist = frame[::2, ::2].transpose(2, 0, 1) / np.float32(255)
        return {"front": frame, "wrist": wrist, "arm": np.float32([self.left])}

    def close(self):
        Chase.alive -= 1


def red(obs, info=None):
    return obs[..., 0] == 255


def look(obs):
    seen = red(obs["front"] if isinstance(obs, dict) else obs)
    return int(seen[:, len(seen) // 2 :].any())


def dark(frames):
    return 0 * frames


def broken():
    raise RuntimeError("no licence")
'''


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("mine")
    del sys.modules["mine"]


def evaluate(task="mine:Chase", policy="mine:look", adapter=None, **options):
    options = {"episodes": 6, "video": False, "suites": ["low_light"], "out": "run"} | options
    return aw.evaluate(task, policy, adapter, **options)


@pytest.mark.usefixtures("no_page")
def test_shares_count_from_a_random_policy_on_the_same_episodes(mine):
    result = evaluate()
    clean, dim, random = (result.rows[i : i + 6] for i in (0, 6, 12))
    lengths = [4 + episode_seed(0, "evaluate", i) % 3 for i in range(6)]
    assert [-row["return"] for row in clean] == [row["length"] for row in random] == lengths
    assert {(row["policy"], row["baseline"]) for row in random} == {("random", True)}
    top, middle, floor = (sum(row["return"] for row in rows) for rows in (clean, dim, random))
    assert result.score("low_light").recovery.value == pytest.approx(
        (middle - floor) / (top - floor)
    )
    assert (result.score("clean").success, len(result.scores)) == (1, 2)
    assert sorted(map(str, read_rows(Path("run/episodes.jsonl")))) == sorted(map(str, result.rows))
    assert mine.Chase.alive == 0


@pytest.mark.usefixtures("no_page")
def test_success_as_the_metric(mine):
    result = evaluate(metric="success", suites=["dropped_frames"], episodes=30, batch=30)
    wins = [row["success"] for row in result.rows[30:]]
    assert 0 < sum(wins) < len(wins) == 30
    assert result.score("dropped_frames").recovery.value == pytest.approx(np.mean(wins))


@pytest.mark.usefixtures("no_page")
def test_an_environment_with_no_end_is_cut_off(mine, caplog):
    options = {"env_kwargs": {"endless": True}, "suites": [], "episodes": 1}
    assert evaluate(max_steps=7, **options).rows[0]["length"] == 7
    assert "--max-steps" not in caplog.text
    assert evaluate(**options, out="long").rows[0]["length"] == 1000
    assert "--max-steps" in caplog.text


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--policy mine:look --suites clean", 0, ""),
        ("--policy mine:look --suites clean low_light", 1, "Under low_light the policy keeps"),
        ("--policy mine:look --suites clean --adapter mine:dark", 1, "behind the adapter keeps"),
        ("--policy random --suites clean", 1, "no better than a random one"),
    ],
)
def test_fail_under(mine, capsys, flags, status, said):
    line = "evaluate --task mine:Chase --env-kwargs side=24 noisy=true --fail-under 0.9 --out run"
    assert main(f"{line} {flags}".split()) == status
    assert said in capsys.readouterr().err
    assert read_rows(Path("run/episodes.jsonl"))[0]["env_kwargs"] == {"side": 24, "noisy": True}


def test_each_camera_is_repaired_and_the_rest_passes(mine):
    seen = []

    def policy(obs):
        seen.append(obs)
        return mine.look(obs)

    options = {"env_kwargs": {"robot": True}, "suites": ["video-hard"], "episodes": 2}
    page = evaluate(mine.Chase, policy, "mine:dark", **options).report.read_text()
    last = [obs for obs in seen if not obs["front"].any()][-1]
    assert (last["wrist"].max(), last["arm"]) == (0, 1)
    assert (last["wrist"].shape, last["wrist"].dtype) == ((3, 8, 8), np.float32)
    assert "a step for 2 cameras" in page
    assert "confidence" not in page


def test_the_masks_of_several_large_cameras_are_collected(mine):
    options = {"env_kwargs": {"side": 224, "robot": True}, "frames": 1, "episode_steps": 2}
    file = EpisodeFile(aw.collect("mine:Chase", "mine:look", "a.h5", **options))
    assert (file.header["groups"], file.shapes["frames"]) == ([0, 0, 1, 1], (224, 224, 3))
    front, wrist, *_ = file.read()
    assert np.array_equal(front["masks"], mine.red(front["frames"]))
    assert wrist["frames"].shape == (3, 112, 112, 3)
    assert np.array_equal(wrist["masks"], mine.red(wrist["frames"]))


def test_masks_from_a_callback_or_not_at_all(mine, caplog):
    options = {"env_kwargs": {"noisy": True}, "frames": 20}
    episode = next(
        EpisodeFile(aw.collect(mine.Chase, "random", "a.h5", masks="mine:red", **options)).read()
    )
    assert episode["masks"].sum((1, 2)).tolist() == [16] * len(episode["frames"])
    assert "only the repair" not in caplog.text
    assert "masks" not in EpisodeFile(aw.collect(mine.Chase, "random", "b.h5", **options)).shapes
    assert "only the repair is trained" in caplog.text


def test_mujoco_masks_line_up_or_are_not_used():
    def cartpole():
        return aw.make("cartpole-swingup", size=64, render="exact")

    truth = aw.make("cartpole-swingup", size=64, masks=True).reset(seed=3)[1]["mask"]
    mask = find_task(cartpole).make(EnvConfig(masks=True)).reset(seed=3)[1]["mask"][""]
    assert (mask & truth).sum() / (mask | truth).sum() > 0.95

    def shifted():
        return gym.wrappers.TransformObservation(cartpole(), lambda obs: np.roll(obs, 5, 0), None)

    assert not find_task(shifted).has_masks(EnvConfig())


def test_harden_without_masks(mine, monkeypatch):
    plotted = []
    chart = evaluation_clips.confidence_chart
    monkeypatch.setattr(
        evaluation_clips, "confidence_chart", lambda *a: plotted.append(a) or chart(*a)
    )
    options = {"env_kwargs": {"noisy": True, "robot": True}, "suites": ["rain"], "video": False}
    result = aw.harden(mine.Chase, mine.look, minutes=0.03, episodes=2, widths=(8, 8), **options)
    adapter = aw.Adapter.load("runs/harden-mine-Chase")
    assert (adapter.output, adapter.has_mask, adapter.tasks) == ("restored", False, ("mine:Chase",))
    (confidence, corruptions), *_ = plotted
    assert len(plotted) == 4  # each camera, under rain and on clean input
    assert corruptions == ["rain"] * len(confidence) == ["rain"] * (result.rows[0]["length"] + 1)
    assert "no safety guarantee" in result.report.read_text()
    assert mine.Chase.alive == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "mine:broken"}, r"mine:broken raised RuntimeError: no licence .*mine.py, line"),
        ({"task": "Pendlum-v1"}, "Did you mean: `Pendulum`"),
        ({"task": lambda: 3}, "is not a gymnasium.Env"),
        ({"env_kwargs": {"sid": 3}}, "unexpected keyword argument 'sid'"),
        ({"masks": lambda obs, info: np.ones((8, 8))}, r"shape \(8, 8\) for frames of size \(16, "),
        ({"masks": "mine:red", "env_kwargs": {"robot": True}}, "mine:red raised"),
        ({"masks": "mujoco"}, "no MuJoCo model"),
        ({"masks": "none", "suites": ["video-hard"]}, "has no masks"),
        ({"masks": "none", "ablation": "mask-only"}, "need masks"),
        ({"batch_size": 10**9}, "Set --batch-size to"),
        ({"init": "robosuite", "experts": 3}, "init keeps its shape"),
        ({"policy": lambda obs: 0.5}, r"are Discrete\(2\); the policy gave 0.5"),
        ({"policy": "reference"}, "No reference policy"),
        ({"size": 32}, "has images in its observations"),
        ({"metric": "success", "max_steps": 2}, "neither `is_success`"),
        ({"task": "walker-walk", "max_steps": 2}, "`max_steps` is for a Gymnasium id"),
    ],
)
def test_bad_input_is_refused_before_any_training(mine, options, message):
    with pytest.raises(aw.InputError, match=message):
        aw.harden(**{"task": "mine:Chase", "policy": "mine:look", "out": "run"} | options)
    assert not Path("run").exists()


def test_a_state_only_environment_is_seen_through_render(tmp_path):
    task, _ = find_task("Pendulum-v1").configure(EnvConfig(size=(40, 40)))
    assert task.observation_space == spaces.Box(0, 255, (40, 40, 3), np.uint8)
    assert aw.preview("Pendulum-v1", "rain", tmp_path / "a.png", steps=2, size=40).exists()


@pytest.mark.usefixtures("short_episodes", "no_page")
def test_the_masked_output_counts_as_foreground_and_keeps_its_own_results(tmp_path):
    options = {"suites": [], "episodes": 1, "out": tmp_path}
    evaluate("cartpole-swingup", "reference", "dmc", **options)
    with pytest.raises(aw.InputError, match="foreground output, not its masked one"):
        evaluate("cartpole-swingup", "reference", "dmc", adapter_output="masked", **options)
    options |= {"out": tmp_path / "masked", "adapter_output": "masked"}
    rows = evaluate("cartpole-swingup", "random", "dmc", **options).rows
    assert [(r["scene"], r["adapter_output"]) for r in rows] == [
        ("foreground", None),
        ("full", "masked"),
    ]


def test_the_pendulum_example(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pendulum.py", "--quick", "--out", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/pendulum.py"), run_name="__main__")
    rows = read_rows(tmp_path / "hardened/episodes.jsonl")
    assert [row["adapter_output"] for row in rows[:5]] == [None, "restored"] * 2 + [None]
    assert {(*row["size"], row["length"]) for row in rows} == {(64, 64, 10)}
    assert aw.Adapter.load(tmp_path / "hardened").has_mask
