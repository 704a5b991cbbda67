"""Entries that are no arrays, look-alikes of environments, and other libraries' renderers."""

import collections
import gc
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_equal

import allweather as aw
from allweather.envs.mujoco import gl
from allweather.wrappers.transform import stack, unstack

RGB = spaces.Box(0, 255, (16, 24, 3), np.uint8)
ODD = spaces.Dict(
    camera=RGB,
    scan=spaces.Sequence(spaces.Box(-1, 1, (3,)), stack=True),
    words=spaces.Sequence(spaces.Text(5)),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    nothing=spaces.Dict(),
)


@pytest.mark.parametrize(
    "entries",
    [
        [1, 2],
        [True, 0.5],
        [np.float32(1), np.array(2.0)],
        ["left", "go right"],
        [None, np.zeros(2)],
        [{}, {}],
        [(), ()],
        [(1,), (2, "b")],
        [[1, 2], [3]],
        [{"a": 1}, {"b": 2}],
        [np.zeros((2, 3)), np.zeros((5, 3))],
        [np.zeros((2, 3)), np.zeros((2, 4))],
        [np.zeros(2, np.uint8), np.zeros(2)],
        [collections.OrderedDict(a=1), collections.OrderedDict(a=2)],
        [ODD["graph"].sample(num_nodes=n) for n in (1, 4)],
    ],
    ids=lambda entries: type(entries[0]).__name__,
)
def test_unstack_gives_back_what_was_stacked(entries):
    members = [{"frame": np.full(2, i), "entry": entry} for i, entry in enumerate(entries)]
    assert repr(unstack(stack(members))) == repr(members)
    assert repr(unstack(stack(members[:1]))) == repr(members[:1])
    assert_equal(stack(members)["frame"], [[0, 0], [1, 1]])


def test_numbers_are_still_batched_as_an_array():
    assert_equal(stack([3, 4]) + 1, np.array([4, 5]), strict=True)


def test_odd_entries_pass_through_a_vector_environment(film):
    envs = gym.vector.SyncVectorEnv([lambda: film(ODD)] * 2)
    clean = envs.reset(seed=0)[0]
    obs = aw.Corrupt(envs, "haze").reset(seed=0)[0]
    assert_equal(obs["camera"][1], aw.Stream("haze", 1)(clean["camera"][1]))
    assert repr(obs | {"camera": None}) == repr(clean | {"camera": None})


def test_the_autoreset_mode_is_not_taken_from_shared_metadata(film):
    modes = gym.vector.AutoresetMode
    envs = gym.vector.SyncVectorEnv([lambda: film(length=1)], autoreset_mode=modes.SAME_STEP)
    envs.metadata["autoreset_mode"] = modes.NEXT_STEP  # as a later one does before Gymnasium 1.4
    envs = aw.Corrupt(envs, "low_light")
    envs.reset(seed=0)
    assert envs.step([0])[4]["final_obs"][0].mean() < 90
    assert envs.metadata["autoreset_mode"] is modes.SAME_STEP


def look_alike(module, reset=lambda self: None, base=object, **members):
    return type("Env", (base,), {"__module__": module, "reset": reset, "step": reset, **members})()


@pytest.mark.parametrize(
    ("env", "fix"),
    [
        (look_alike("gym.core"), "old gym package.*GymV21"),
        (look_alike("gym.core", lambda self, seed=None: None), "old gym package.*GymV26"),
        (look_alike("mine"), "old gym API"),
        (look_alike("mine", base=gym.Env), "old gym API"),
        (look_alike("mine", lambda self, **options: None), "Derive its class"),
        (look_alike("dm_env._environment"), "DmControlCompatibilityV0"),
        (look_alike("pettingzoo.utils.env"), "several agents"),
        (look_alike("procgen", num_envs=4), "vector environment"),
        (gym.Env, r"Env\(\)"),
    ],
)
def test_a_look_alike_is_told_its_fix(env, fix):
    with pytest.raises(aw.InputError, match=fix):
        aw.Corrupt(env)


def test_a_step_of_four_parts_is_told_its_fix(film):
    env = film()
    env.step = lambda action: (env.obs, 0.0, False, {})
    wrapped = aw.Corrupt(env)
    wrapped.reset()
    with pytest.raises(aw.InputError, match="old gym API"):
        wrapped.step(0)


@pytest.fixture
def pendulum():
    pytest.importorskip("imageio")
    gl.backend()
    return lambda: gym.make("InvertedPendulum-v5", render_mode="rgb_array", width=32, height=32)


def test_mujoco_viewers_leave_one_another_alone(pendulum):
    with pendulum() as bare:
        bare.reset(seed=0)
        expected = bare.render()
    first, closed, dropped = (aw.Corrupt(pendulum(), "clean") for _ in range(3))
    assert_equal(first.reset(seed=0)[0], expected)  # learning its size has not aimed the camera
    closed.reset(seed=1)
    dropped.reset(seed=2)
    assert_equal(first.reset(seed=0)[0], expected)
    closed.close()
    del closed, dropped
    gc.collect()
    assert_equal(first.reset(seed=0)[0], expected)
    first.close()


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere MuJoCo's own choice works")
def test_mujoco_may_be_imported_before_a_backend_is_chosen():
    script = """
import mujoco
from allweather.envs.mujoco import gl
from allweather.wrappers.viewers import isolate_viewers
gl.prepare()
isolate_viewers()
model = mujoco.MjModel.from_xml_string('<mujoco><worldbody><geom size="1"/></worldbody></mujoco>')
data = mujoco.MjData(model)
mujoco.mj_forward(model, data)
other, renderer = mujoco.Renderer(model, 16, 16), mujoco.Renderer(model, 16, 16)
renderer.update_scene(data)
before = renderer.render()
other.close()
assert before.any() and (renderer.render() == before).all()
renderer.close()
"""
    assert run_headless(script) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere Gymnasium's own choice works")
def test_gymnasiums_viewer_gets_a_headless_backend():
    pytest.importorskip("imageio")
    script = """
import gymnasium as gym
from allweather.wrappers.viewers import isolate_viewers
with gym.make("InvertedPendulum-v5", render_mode="rgb_array", width=16, height=16) as env:
    isolate_viewers()
    env.reset()
    assert env.render().any()
"""
    assert run_headless(script) == (0, "")


def run_headless(script):
    unset = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY", "WAYLAND_DISPLAY")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    return result.returncode, result.stderr
