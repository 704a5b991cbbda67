import json
import logging
import os
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

import allweather as aw
from allweather.data.episodes import EpisodeFile
from allweather.envs.make import find_task
from allweather.envs.task import EnvConfig
from allweather.rollout import cores
from allweather.rollout.cores import Cores, open_cores
from allweather.rollout.workers import open_envs

pytestmark = pytest.mark.usefixtures("no_page")


def rows(folder):
    return [json.loads(line) for line in (folder / "episodes.jsonl").read_text().splitlines()]


def test_an_evaluation_has_the_same_rows_and_films_with_workers(tmp_path, tiny_adapter, caplog):
    caplog.set_level(logging.INFO, "allweather")
    threads, options = torch.get_num_threads(), {"episodes": 3, "batch": 2, "video": False}
    for workers in (0, 2):
        out = tmp_path / str(workers)
        aw.evaluate("toy-dot", "random", tiny_adapter, out=out, workers=workers, **options)
    assert "run in 2 worker processes" in caplog.text
    assert rows(tmp_path / "0") == rows(tmp_path / "2")
    assert len({row["return"] for row in rows(tmp_path / "2")}) == 3
    plain, spread = ({path.name for path in tmp_path.glob(f"{n}/*/*")} for n in (0, 2))
    assert plain == spread != set()
    assert torch.get_num_threads() == threads


def test_a_collection_has_the_same_episodes_with_workers(tmp_path):
    options = {"frames": 180, "episode_steps": 9, "tuples": "vdcs"}
    paths = [
        aw.collect("toy-dot", "random", tmp_path / f"{workers}.h5", workers=workers, **options)
        for workers in (0, 1)
    ]
    plain, spread = (list(EpisodeFile(path).read()) for path in paths)
    assert len(plain) == 18
    np.testing.assert_equal(spread, plain)


FORKING = """
import os, sys
from allweather.cli import main
from allweather.envs.mujoco.gl import draws_after_fork
forks = []
os.register_at_fork(before=lambda: forks.append(1))
for workers in "02":
    assert main([*sys.argv[1:], "--workers", workers, "--out", f"{workers}.h5"]) == 0
assert len(forks) == 2 * draws_after_fork()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_the_command_line_forks_its_workers_which_give_the_same_episodes(tmp_path):
    command = "collect --task cartpole-swingup --policy reference --frames 160 --episode-steps 9"
    words = [*command.split(), "--tuples", "video-easy+vdcs"]
    subprocess.run([sys.executable, "-c", FORKING, *words], cwd=tmp_path, check=True, timeout=200)
    np.testing.assert_equal(*(list(EpisodeFile(tmp_path / f"{n}.h5").read()) for n in (0, 2)))


YIELDING = """
import os, gymnasium as gym
from allweather.rollout.workers import Workers
class Teller(gym.Env):
    observation_space = action_space = None
    def reset(self, seed):
        return os.getsid(0), os.getpgid(0) == os.getpid(), os.nice(0)
for fork in (True, False):
    workers = Workers(1, fork=fork)
    with workers.open([Teller]) as (env,):
        assert env.reset() == (os.getsid(0), True, min(os.nice(0) + 5, 19))
    workers.close()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_workers_give_way_within_our_session_and_out_of_reach_of_ctrl_c():
    subprocess.run([sys.executable, "-c", YIELDING], check=True, timeout=100)


def test_what_an_environment_leaves_to_its_finaliser_is_done_in_a_worker(tmp_path):
    class Logging(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)

        def __init__(self):
            self.hooks = [self.reset]  # a cycle, so only the garbage collector frees it

        def __del__(self):
            (tmp_path / "log").write_text("saved")

    with open_envs(Logging, 1, workers=1):
        pass
    assert (tmp_path / "log").read_text() == "saved"


def test_the_shipped_networks_give_the_same_on_any_number_of_threads(walker_frames):
    adapter, policy = aw.Adapter.load("dmc"), aw.load_policy("reference", task="walker-walk")
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append([adapter(walker_frames), policy.step(walker_frames, None, [])[0]])
    torch.set_num_threads(threads)
    np.testing.assert_equal(*results)


def lamp(brightness):
    class Lamp(gym.Env):
        observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.step(0)[0], {}

        def step(self, action):
            frame = self.np_random.integers(256, size=(16, 16, 3), dtype=np.uint8)
            return frame, brightness() * float(self.np_random.random()), False, False, {}

    return Lamp


def test_a_users_environment_runs_in_workers_only_if_it_plays_the_same_there(tmp_path, caplog):
    caplog.set_level(logging.INFO, "allweather")
    here, lock = os.getpid(), threading.Lock()
    cases = {
        "run in 1 worker process": lambda: 1,
        "plays otherwise in another process": lambda: 1 + (os.getpid() != here),
        "cannot pass between processes": lambda: 1 + lock.locked(),
    }
    options = {"episodes": 2, "max_steps": 4, "video": False}
    aw.evaluate(lamp(lambda: 1), "random", out=tmp_path / "plain", workers=0, **options)
    for number, (told, brightness) in enumerate(cases.items()):
        aw.evaluate(lamp(brightness), "random", out=tmp_path / str(number), workers=1, **options)
        assert told in caplog.text
        assert rows(tmp_path / str(number)) == rows(tmp_path / "plain")


def test_batches_run_ahead_and_come_in_order():
    third_has_started, started = threading.Event(), []

    def batch(number):
        started.append(number)
        if number == 2:
            third_has_started.set()
        assert third_has_started.wait(30)
        yield from (number, 10 + number)
        if number == 3:
            raise aw.InputError("the fourth fails")

    lanes = Cores(lanes=3)
    batches = lanes.overlap(map(batch, range(100)))
    assert list(next(batches)) == [0, 10]
    assert sorted(started) == [0, 1, 2]
    assert [list(next(batches)) for _ in range(2)] == [[1, 11], [2, 12]]
    with pytest.raises(aw.InputError, match="the fourth fails"):
        list(next(batches))
    lanes.close()


@pytest.mark.parametrize(
    ("task", "step_seconds", "steps", "share", "forks", "expected"),
    [
        ("toy-dot", 0.002, 10_000, "4", False, 4),
        ("toy-dot", 0.002, 2000, "4", False, 0),  # over before they would have started
        ("toy-dot", 0.002, 2000, "4", True, 4),
        ("toy-dot", 0.0001, 10**6, "4", True, 0),  # quicker done than passed on
        ("toy-dot", 0.002, 10_000, "1", True, 0),  # one of a sweep's jobs
        (lamp(lambda: 1), 0.002, 10_000, "4", False, 0),
    ],
)
def test_by_default_workers_start_where_they_pay(
    task, step_seconds, steps, share, forks, expected, monkeypatch
):
    counts = []
    monkeypatch.setenv("ALLWEATHER_CORES", share)
    monkeypatch.setattr(cores, "MAX_WORKERS", 16)
    monkeypatch.setattr(cores, "_suits_forks", lambda *_: forks)
    monkeypatch.setattr(cores, "memory_limit", lambda: 2**40)
    monkeypatch.setattr(cores, "_step_seconds", lambda *_: step_seconds)
    monkeypatch.setattr(cores, "_start", lambda _, __, count, ___: counts.append(count) or Cores())
    with open_cores(find_task(task), [EnvConfig()], None, 10, 2, steps):
        assert sum(counts) == expected
