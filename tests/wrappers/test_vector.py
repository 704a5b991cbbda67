"""Gymnasium's vector environments. Wrapping the batch must equal wrapping each member."""

import copy
import functools
import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation
from numpy.testing import assert_allclose, assert_equal

import allweather as aw

RGB = spaces.Box(0, 255, (16, 24, 3), np.uint8)
ROBOT = spaces.Dict(front=RGB, arm=spaces.Dict(wrist=RGB, joints=spaces.Box(-1, 1, (7,))))
MODES = ["NextStep", "SameStep", "Disabled"]

WORKERS = """
import functools, os, signal
import gymnasium as gym
import numpy as np
import pytest
import allweather as aw

def stacked(wrap):
    env = aw.Corrupt(gym.make("Pendulum-v1", render_mode="rgb_array"), "clean", size=16)
    return gym.wrappers.FrameStackObservation(wrap(env), 2)

if __name__ == "__main__":
    members = gym.vector.SyncVectorEnv([functools.partial(stacked, aw.Corrupt)] * 2)
    expected = members.reset(seed=4)[0]
    for context, inside in (("fork", False), ("spawn", True)):
        make = functools.partial(stacked, aw.Corrupt if inside else gym.Wrapper)
        workers = gym.vector.AsyncVectorEnv([make] * 2, context=context)
        envs = workers if inside else aw.Corrupt(workers)
        assert np.array_equal(envs.reset(seed=4)[0], expected)
        for process in workers.processes:
            os.kill(process.pid, signal.SIGKILL)
            process.join()
        with pytest.raises((EOFError, ConnectionError)):
            envs.step(envs.action_space.sample())
        workers.closed = True
    print("done")
"""


def run(envs, mode, seed=7):
    rows = [copy.deepcopy(envs.reset(seed=seed))]
    for _ in range(8):
        rows.append(copy.deepcopy(envs.step(np.zeros(3, int))))
        if mode == "Disabled" and (done := rows[-1][2]).any():
            rows.append(copy.deepcopy(envs.reset(options={"reset_mask": done})))
    for *_, info in rows:
        if "final_obs" in info:
            info["final_obs"] = list(info["final_obs"])
    return rows


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["plain", "dict", "stack", "masks", "nested"])
def test_corrupting_the_batch_equals_corrupting_each_member(film, mode, kind):
    make, suite, seed = {
        "plain": (film, "vdcs", 7),
        "dict": (lambda: film(ROBOT), "vdcs", [5, 1, 9]),
        "stack": (lambda: FrameStackObservation(film(spaces.Box(0, 1, (16, 24))), 3), "vdcs", 7),
        "masks": (lambda: film(masks=True), "video-hard+camera_shake", 7),
        "nested": (lambda: aw.Corrupt(film(ROBOT), "haze"), "rain", 7),
    }[kind]
    batch = aw.Corrupt(SyncVectorEnv([make] * 3, copy=False, autoreset_mode=mode), suite)
    members = SyncVectorEnv([lambda: aw.Corrupt(make(), suite)] * 3, autoreset_mode=mode)
    assert isinstance(batch, gym.vector.VectorEnv)
    assert batch.observation_space == members.observation_space
    rows = run(batch, mode, seed)
    assert_equal(rows, run(members, mode, seed))
    assert any("final_obs" in row[-1] for row in rows) == (mode == "SameStep")


@pytest.mark.parametrize("mode", MODES)
def test_adapt_runs_once_on_the_whole_batch(film, tiny_adapter, monkeypatch, mode):
    members = SyncVectorEnv([lambda: aw.Adapt(film(), tiny_adapter)] * 3, autoreset_mode=mode)
    expected, calls, repair = run(members, mode), [], aw.Adapter.step
    monkeypatch.setattr(aw.Adapter, "step", lambda *args: calls.append(args) or repair(*args))
    rows = run(aw.Adapt(SyncVectorEnv([film] * 3, autoreset_mode=mode), tiny_adapter), mode)
    assert len(calls) == len(rows)
    for row, other in zip(rows, expected, strict=True):
        assert_allclose(row[0].astype(int), other[0], atol=1)
        for i in np.flatnonzero(row[-1].get("_final_obs", [])):
            assert_allclose(row[-1]["final_obs"][i].astype(int), other[-1]["final_obs"][i], atol=1)


def test_the_inner_results_are_left_as_they_were(film):
    class Keep(gym.vector.VectorWrapper):
        def step(self, actions):
            self.given = super().step(actions)
            self.copied = copy.deepcopy(self.given)
            return self.given

    make = functools.partial(film, ROBOT, length=1)
    inner = Keep(aw.Corrupt(SyncVectorEnv([make] * 2, autoreset_mode="SameStep"), "haze"))
    envs = aw.Corrupt(inner, "rain")
    envs.reset(seed=0)
    assert envs.step([0, 0])[-1]["final_info"]["corruption"]["front"][0] == "haze+rain"
    for *_, info in (inner.given, inner.copied):
        info["final_obs"] = list(info["final_obs"])
    assert_equal(inner.given, inner.copied)


def test_it_renders_what_was_seen_and_pickles(film):
    envs = aw.Corrupt(SyncVectorEnv([film] * 2))
    assert_equal(envs.reset(seed=0)[0], np.array(envs.render()))
    assert_equal(pickle.loads(pickle.dumps(envs)).step([0, 0]), envs.step([0, 0]))


def test_state_only_members_are_wrapped_one_by_one():
    make = functools.partial(gym.make_vec, "Pendulum-v1", 2, "sync", render_mode="rgb_array")
    with pytest.raises(aw.InputError, match=r"wrappers=\[aw\.Corrupt\]"):
        aw.Corrupt(make())
    assert make(wrappers=[aw.Corrupt]).reset(seed=0)[0].shape == (2, 500, 500, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_workers_give_the_same_frames_and_a_dead_one_raises(python):
    result = python(WORKERS)
    assert result.stdout == "done\n", result.stderr
