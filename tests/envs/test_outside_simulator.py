"""A simulator that allweather has never heard of gets every feature from its record alone."""

import copy

import numpy as np
import pytest

import allweather as aw
from allweather.core.files import read_json
from allweather.data.episodes import EpisodeFile
from allweather.envs.make import find_task


class Slider:
    """Slides a square to the right. It meets `Simulator` without deriving from it."""

    name = "slider"
    action_size = 1
    action_repeat = 1
    max_env_steps = 10
    step_seconds = 0.1
    treads_floor = False
    uses_gl = False

    def __init__(self, size, render):
        self.size = size or (32, 32)
        self.reset(0)

    def reset(self, seed):
        self.x = np.random.default_rng(seed).uniform(0, 0.6)

    def step(self, action):
        self.x = float(np.clip(self.x + 0.1 * action[0], 0, 1))
        return self.x, False

    def state(self):
        return np.array([self.x], np.float32)

    def facts(self):
        return {"success": self.x > 0.9}

    def repaint(self, palette):
        pass

    def draw_foreground(self, painted=False):
        height, width = self.size
        mask = np.zeros(self.size, bool)
        mask[height // 4 : height // 2, round(0.75 * width * self.x) :][:, : width // 4] = True
        return mask[..., None] * np.array([240, 140, 40], np.uint8), mask

    def draw_full(self, painted=False):
        frame, mask = self.draw_foreground()
        return np.where(mask[..., None], frame, np.uint8(60))

    def draw_cutout(self, floor):
        return self.draw_full(), self.draw_foreground()[1]

    def close(self):
        pass


def push_in_daylight(frame):
    return [1.0 if np.median(frame) > 45 else -1.0]


@pytest.fixture(autouse=True)
def _registered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    aw.register_task("slider", Slider)


def test_it_is_scored_by_success():
    options = {"suites": ["low_light"], "metric": "success", "episodes": 2, "video": False}
    result = aw.evaluate("slider", push_in_daylight, **options)
    assert [score.mean.value for score in result.scores] == [1, 0]
    assert [row["success"] for row in result.rows] == [True, True, False, False]


def test_one_that_never_tells_of_success_is_refused(monkeypatch):
    monkeypatch.delattr(Slider, "facts")
    with pytest.raises(aw.InputError, match="neither `is_success` nor `success`"):
        aw.evaluate("slider", "random", metric="success", video=False)


def test_its_masks_keep_the_foreground_before_a_video():
    env = aw.make("slider", "video-hard", masks=True)
    frame, info = env.reset(seed=0)
    assert info["mask"].sum() == 64
    assert (frame[info["mask"]] == (240, 140, 40)).all()
    assert (frame != info["clean"]).any(-1)[~info["mask"]].mean() > 0.9
    np.testing.assert_array_equal(copy.deepcopy(env).step([1])[0], env.step([1])[0])


def test_its_attributes_are_set_through_the_environment():
    simulator = aw.make("slider").unwrapped.simulator
    simulator.x = 0.75
    assert simulator.state().tolist() == [0.75]


def test_it_is_collected_with_its_truth():
    file = EpisodeFile(aw.collect("slider", "random", "frames.h5", frames=22))
    assert {"frames", "foreground", "masks", "states"} <= file.shapes.keys()
    assert (file.header["task"], file.lengths) == ("slider", [11, 11])


def test_it_is_hardened():
    options = {"minutes": 0.02, "episodes": 1, "video": False, "widths": (4, 4), "batch_size": 2}
    result = aw.harden("slider", push_in_daylight, out="run", metric="success", **options)
    adapter = aw.Adapter.load("run")
    assert (adapter.tasks, adapter.has_mask, adapter.size) == (("slider",), True, (32, 32))
    assert result.score("vdcs", adapted=True).metric == "success"


def test_it_is_trained_on_and_probed(tmp_path):
    aw.train("drqv2", "slider", "run", preset="debug", env_steps=20)
    scores = aw.probe("run", "probe", policy="random", frames=300)
    assert scores["pixels"]["state"] > 0.9 > 0.1 > scores["chance"]["state"]
    assert read_json(tmp_path / "probe/probe-config.json")["config"]["task"] == "slider"


def test_its_record_has_defaults_for_what_it_leaves_out():
    task = find_task("slider")
    assert (task.size, task.max_env_steps, task.family) == ((32, 32), 10, "slider")
    assert (task.positions.tolist(), task.script, task.needs_baseline) == ([True], None, False)
    with pytest.raises(AttributeError):
        task.name = "other"
