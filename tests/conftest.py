import contextlib
import functools
import gc
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings

import allweather as aw
from allweather.agents.registry import AGENTS
from allweather.corruptions.operators import OPERATORS
from allweather.corruptions.suites import SUITES
from allweather.envs import requirements
from allweather.envs.make import _simulator_task
from allweather.envs.mujoco import gl
from allweather.envs.mujoco.dmc import DmControl
from allweather.envs.registry import SIMULATORS
from allweather.envs.robodesk.simulator import RoboDesk
from allweather.envs.robosuite.simulator import Robosuite

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

# Tests import dm_control to compare with it, and it fixes its backend when imported.
gl.backend()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers share the cores


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("sims") and not all(
        map(requirements.installed, requirements.VERSIONS)
    ):
        pytest.skip("needs `make sims`")


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Spares the garbage collector the imported packages, which take it 0.4 s each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_cache_and_registries(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ALLWEATHER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    # Whether workers start by default depends on the machine's speed.
    monkeypatch.setattr("allweather.rollout.cores.MAX_WORKERS", 0)
    with contextlib.ExitStack() as stack:
        for registry in (OPERATORS, SUITES, SIMULATORS, AGENTS):
            stack.enter_context(mock.patch.dict(registry))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def walker_frames():
    """Eight poses of the walker in the full scene, (8, 84, 84, 3), read-only."""
    env = aw.make("walker-walk")
    frames = np.stack([env.reset(seed=seed)[0] for seed in range(8)])
    frames.flags.writeable = False
    return frames


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """An episode file of 20 short cartpole episodes at 32 px."""
    path = tmp_path_factory.mktemp("data") / "frames.h5"
    return aw.collect("cartpole-swingup", "random", path, frames=200, episode_steps=9, size=32)


@pytest.fixture(scope="session")
def moe_file():
    """The ACO-MoE adapter that 0.1.0 shipped as dmc."""
    return Path(__file__).parent / "release" / "dmc.safetensors"


@pytest.fixture(scope="session")
def tiny_adapter():
    path = Path(__file__).parent / "formats" / "v1" / "adapter.safetensors"
    return aw.Adapter.load(path, output="restored", device="cpu")


@pytest.fixture
def python(tmp_path):
    """Runs a script in a fresh interpreter with no display and no GL backend chosen."""

    def run(script, **variables):
        dropped = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY", "WAYLAND_DISPLAY", "LP_NUM_THREADS")
        env = {key: value for key, value in os.environ.items() if key not in dropped}
        env.pop("DISABLE_RENDER_THREAD_OFFLOADING", None)
        # Collecting less often takes a sixth off the time that importing PyTorch takes.
        (tmp_path / "script.py").write_text(f"import gc; gc.set_threshold(100_000)\n{script}")
        return subprocess.run(
            [sys.executable, "script.py"],
            cwd=tmp_path,
            env=env | variables,
            capture_output=True,
            text=True,
            timeout=240,
        )

    return run


@pytest.fixture
def interrupt(monkeypatch):
    """Makes a method raise KeyboardInterrupt on its nth call, and work as usual otherwise."""

    def install(owner, name, nth):
        original, calls = getattr(owner, name), []

        def interrupted(*args, **kwargs):
            calls.append(None)
            if len(calls) == nth:
                raise KeyboardInterrupt
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, interrupted)

    return install


@pytest.fixture
def no_page(monkeypatch):
    """Has `evaluate` write no report.html, for tests that do not read it."""
    monkeypatch.setattr("allweather.workflows.evaluate.write_evaluation_page", lambda folder: None)


_short_task = functools.cache(_simulator_task)


def _shorten_episodes(monkeypatch):
    for simulator in (DmControl, Robosuite, RoboDesk):
        monkeypatch.setattr(simulator, "max_env_steps", 24)
    monkeypatch.setattr("allweather.envs.make._shipped_task", _short_task)


@pytest.fixture
def short_episodes(monkeypatch):
    """Ends the simulators' episodes after 12 agent steps."""
    _shorten_episodes(monkeypatch)


@pytest.fixture(scope="module")
def module_short_episodes():
    """`short_episodes` for a whole module, and thus for its shared fixtures."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        _shorten_episodes(monkeypatch)
        yield
