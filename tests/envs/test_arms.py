"""What holds for all three manipulation tasks."""

import contextlib
import copy
import functools
import os
import pickle
import weakref

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

import allweather as aw
from allweather.core.errors import AllweatherError, InputError
from allweather.envs import requirements
from allweather.envs.make import task_name
from allweather.rollout.policy import RandomPolicy
from allweather.rollout.runner import run_episodes
from allweather.rollout.workers import Workers
from allweather.workflows.doctor import doctor

SIDES = {"robosuite-door": 168, "robosuite-lift": 168, "robodesk-tv": 96}
each_task = pytest.mark.parametrize(
    "task", [pytest.param(t, marks=pytest.mark.sims) for t in SIDES]
)


def play(env, seed, steps=3):
    rng, frames = np.random.default_rng(0), [env.reset(seed=seed)[0]]
    frames += [env.step(rng.uniform(-1, 1, env.action_space.shape))[0] for _ in range(steps)]
    return np.array(frames)


@each_task
def test_it_passes_gymnasiums_checks(task):
    env = gym.make(f"allweather/{task}-v0", suite="video-hard+vdcs")
    assert env.observation_space.shape == (SIDES[task], SIDES[task], 3)
    check_env(env.unwrapped, skip_close_check=True)


def rollout(env):
    policy, record = RandomPolicy(env.action_space), lambda obs, info: {"frames": obs}
    [episode] = run_episodes([env], [0], policy, record=record, max_steps=3)
    return episode.columns()["frames"]


@pytest.fixture(scope="module")
def worker_frames():
    """Each task's first episode, played in a worker process."""
    makers = [functools.partial(aw.make, task, "video-hard+vdcs", size=48) for task in SIDES]
    with contextlib.closing(Workers(1)) as workers, workers.open(makers) as envs:
        return dict(zip(SIDES, map(rollout, envs), strict=True))


@each_task
def test_a_seed_repeats_whatever_came_before_and_in_a_worker(task, worker_frames):
    used = aw.make(task, "video-hard+vdcs", size=48)
    other = play(used, 1, steps=6)
    assert np.array_equal(worker_frames[task], rollout(used))
    assert not np.array_equal(rollout(used)[0], other[0])


@each_task
def test_a_copy_carries_on_alike(task):
    env = aw.make(task, "color-hard", size=32)
    play(env, 0)
    twin = pickle.loads(pickle.dumps(env)) if task == "robodesk-tv" else copy.deepcopy(env)
    action = np.full(env.action_space.shape, 0.5)
    ours, theirs = env.step(action), twin.step(action)
    assert np.array_equal(ours[0], theirs[0])
    assert ours[1] == theirs[1]


@pytest.mark.slow
@pytest.mark.sims
@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_interleaved_simulators_give_the_frames_that_they_give_alone(python):
    script = """
import hashlib, os, sys, numpy as np
from allweather import make

def play(*tasks):
    envs = [make(task, size=48) for task in tasks]
    digests = [hashlib.sha256(env.reset(seed=0)[0].tobytes()) for env in envs]
    for _ in range(3):
        for env, digest in zip(envs, digests):
            frame = env.step(np.full(env.action_space.shape, 0.5))[0]
            assert frame.std() > 10
            digest.update(frame.tobytes())
    for task, digest in zip(tasks, digests):
        print(task, digest.hexdigest())

for task in ("walker-walk", "robodesk-tv"):
    assert "mujoco" not in sys.modules
    if not os.fork():
        sys.exit(play(task))
    assert os.wait()[1] == 0
play("robosuite-lift")
from allweather.envs.mujoco import renderer
renderer._shared.clear()
play("robosuite-lift", "walker-walk", "robodesk-tv")
"""
    run = python(script, PYTHONWARNINGS="ignore:This process")  # of forking beside BLAS threads
    assert (run.returncode, run.stderr) == (0, "")
    lines = run.stdout.splitlines()
    assert len(lines) == 6
    assert sorted(lines[:3]) == sorted(lines[3:])


@pytest.mark.sims
@pytest.mark.parametrize("task", ["robosuite-lift", "robodesk-tv"])
def test_dropped_environments_do_not_pile_up(task):
    with aw.make(task, size=32) as env:
        physics = weakref.ref(env.unwrapped.physics)
    del env
    aw.make(task, size=32)
    assert physics() is None


@each_task
def test_scene_changes_leave_the_foreground_and_the_rewards(task):
    results = {}
    for suite in ("clean", "video-hard", "video-easy", "color-hard"):
        env = aw.make(task, suite, size=64, masks=True)
        env.reset(seed=3)
        results[suite] = env.step(np.full(env.action_space.shape, 0.3))
    clean, reward, *_, info = results["clean"]
    mask = info["mask"]
    assert 0.02 < mask.mean() < 0.5
    assert not info["foreground"][~mask].any()
    assert np.abs(info["foreground"].astype(int) - clean)[mask].mean() < 12
    assert {result[1] for result in results.values()} == {reward}
    changed = {suite: (result[0] != clean).any(-1) for suite, result in results.items()}
    assert changed["video-hard"][~mask].mean() > 0.99
    assert changed["video-hard"][mask].mean() < 0.01
    assert 0.01 < changed["video-easy"].mean() < 0.8 * changed["video-hard"].mean()
    assert changed["color-hard"][mask].mean() > 0.2


@each_task
def test_fast_frames_are_near_exact_ones(task):
    fast, exact = (aw.make(task, render=r, masks=True).reset(seed=0) for r in ("fast", "exact"))
    assert 0 < np.abs(fast[0].astype(int) - exact[0]).mean() < 7
    masks = fast[1]["mask"], exact[1]["mask"]
    assert (masks[0] & masks[1]).sum() / (masks[0] | masks[1]).sum() > 0.85


def test_options_have_one_spelling():
    name = "robosuite-lift@robot=IIWA,camera=frontview"
    assert task_name("robosuite_lift@camera=frontview, robot=IIWA") == name
    assert task_name("robosuite-lift@robot=IIWA", {"camera": "frontview"}) == name
    assert task_name("robosuite-lift@robot=Panda") == "robosuite-lift"


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("robosuite-lift", {"camera": "top"}, "no camera 'top'. Choose from agentview, birdview"),
        ("robosuite-door@robot=R2D2", {}, "no robot 'R2D2'. Choose from Panda, IIWA"),
        ("robodesk-tv", {"fliker": False}, "flicker"),
        ("robodesk-tv", {"swing": 3}, "Choose from on, off"),
        ("robodesk-tv@swing", {}, "are written as"),
        ("robodesk-tv@swing=on,swing=off", {}, "each once"),
        ("walker-walk", {"robot": "Panda"}, "has no options"),
    ],
)
def test_a_bad_option_lists_the_valid_ones(task, options, message):
    with pytest.raises(InputError, match=message):
        aw.make(task, **options)


def test_without_the_simulators_their_tasks_name_the_command(python):
    result = python("""
import allweather as aw, sys
from allweather.cli import main
from allweather.envs import requirements
requirements.installed = lambda package: "1" if package == "dm_control" else None
aw.make("walker-walk").reset()
assert not {"robosuite", "numba"} & sys.modules.keys()
for task in ("robosuite-door", "robodesk-tv"):
    assert main(["preview", "--task", task])
""")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("make sims") == 2
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "versions", [{"robosuite": "1.4.1"}, {"mujoco": "3.3.0"}, {"mujoco": "5.0"}]
)
def test_an_unsupported_pair_names_one_that_works(versions, monkeypatch):
    usual = {"robosuite": "1.5.2", "mujoco": "4.2.0", "numba": "1", "termcolor": "1"}
    monkeypatch.setattr(requirements, "installed", (usual | versions).get)
    with pytest.raises(AllweatherError, match=r"robosuite 1\.5\.2 works with MuJoCo 4\.2\.0"):
        requirements.require("robosuite")


@pytest.mark.sims
def test_doctor_reports_on_each(monkeypatch):
    installed = requirements.installed
    monkeypatch.setattr(
        requirements, "installed", lambda p: None if p == "robodesk" else installed(p)
    )
    found = dict(doctor())
    assert found["robosuite"].startswith("1.5.2; ")
    assert "make sims" in found["RoboDesk"]


@pytest.mark.slow
@pytest.mark.sims
def test_a_gallery_shows_other_tasks_too(tmp_path):
    page = aw.preview("toy-dot", "all", tmp_path / "g.md", also=["robodesk-tv"])
    assert "## rain\n" in page.read_text()
    assert "(g/robodesk-tv.jpg)" in page.read_text()
    assert np.asarray(Image.open(tmp_path / "g" / "robodesk-tv.jpg")).std() > 30
    with pytest.raises(InputError, match="--suite all"):
        aw.preview("toy-dot", "rain", tmp_path / "a.png", also=["robodesk-tv"])
