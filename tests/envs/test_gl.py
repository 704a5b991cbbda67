"""Choosing a backend, and workers. Each needs a fresh process."""

import ctypes.util
import sys

import pytest

import allweather as aw
from allweather.compute import opengl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="headless GL is for Linux")

RENDER = """
import os
import allweather as aw
env = aw.make("cartpole-swingup", render="exact")
frame = env.reset(seed=0)[0]
assert (frame == env.unwrapped.physics.render(84, 84, 0)).all()
assert (frame == env.render()).all() and frame.std() > 10
assert (frame == env.unwrapped.physics.render(84, 84, 0)).all()  # its context was put back
print(os.environ["MUJOCO_GL"])
"""

WORKERS = """
import functools, os, signal
import gymnasium as gym
import numpy as np
import pytest
import allweather as aw
from allweather.envs.mujoco import gl

def factory(adapter):
    return aw.Adapt(aw.make("walker-walk", "vdcs"), adapter)

if __name__ == "__main__":
    make = functools.partial(factory, aw.Adapter.load("dmc", device="cpu"))
    expected = [make().reset(seed=seed)[0] for seed in (4, 5)]
    for context in ["spawn", "fork"] if gl.context().software else ["spawn"]:
        envs = gym.vector.AsyncVectorEnv([make] * 2, context=context)
        assert np.abs(envs.reset(seed=4)[0].astype(int) - expected).max() <= 1
        os.kill(envs.processes[0].pid, signal.SIGKILL)
        envs.processes[0].join()
        with pytest.raises((EOFError, ConnectionError)):
            envs.step(envs.action_space.sample())
        envs.processes[1].kill()
        envs.closed = True
    print("done")
"""


def test_a_backend_is_chosen_with_no_display(python):
    result = python(RENDER)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.strip() in ("egl", "osmesa")


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_the_users_choice_is_respected_and_exits_quietly(python):
    result = python(RENDER, MUJOCO_GL="osmesa")
    assert (result.returncode, result.stdout, result.stderr) == (0, "osmesa\n", "")


def test_it_renders_after_dm_control_was_imported_with_no_backend(python):
    script = "from dm_control import suite\nimport allweather as aw\n"
    result = python(script + "print(aw.make('walker-walk').reset()[0].std() > 10)")
    assert result.stdout == "True\n", result.stderr


def test_it_needs_no_dm_control(python):
    result = python("""
import sys
sys.modules["dm_control"] = None
from allweather.envs.mujoco.gl import describe_gl
print(describe_gl())
""")
    assert (result.returncode, result.stderr) == (0, "")
    assert " through " in result.stdout


def test_a_choice_that_cannot_work_is_one_error(python):
    result = python("""
import os, allweather.cli
for choice in ("vulkan", "glfw"):
    os.environ["MUJOCO_GL"] = choice
    assert allweather.cli.main(["doctor"]) == 2
""")
    assert result.returncode == 0
    assert result.stderr.count("unset") == 2
    assert "Traceback" not in result.stderr


def test_with_no_library_the_error_names_the_packages(monkeypatch):
    monkeypatch.setattr(opengl, "_library", lambda name: None)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(aw.AllweatherError, match="apt-get install libegl1"):
        opengl.find_backend()


def test_workers_give_the_parents_frames_and_a_dead_one_raises(python):
    result = python(WORKERS)
    assert result.stdout == "done\n", result.stderr
