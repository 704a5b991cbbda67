"""`doctor`: what this machine can do."""

from collections.abc import Iterator

import gymnasium as gym

from allweather.compute.devices import describe_device, has_bfloat16, pick_device
from allweather.core.errors import AllweatherError
from allweather.core.machine import seconds_per_call
from allweather.core.provenance import versions
from allweather.envs import requirements
from allweather.envs.make import make
from allweather.envs.mujoco.gl import describe_gl


def doctor() -> Iterator[tuple[str, str]]:
    """Reports the versions, the device, the GL renderer, and each simulator's frame rate.

    Yields:
        Each finding as it is made, so that those before a failure are still seen.
    """
    yield "Versions", ", ".join(f"{name} {version}" for name, version in versions().items())
    device = pick_device("auto")
    precision = "bfloat16" if has_bfloat16(device) else "float32"
    yield "Device", f"{device.type}: {describe_device(device)}; trains in {precision}"
    av = requirements.installed("av")
    yield "Video", f"PyAV {av}" if av else "no PyAV: pip install av, or use --no-video"
    yield "Renderer", describe_gl()
    yield "Frames/s", _describe_walker()
    yield "robosuite", _describe_arm("robosuite", "robosuite-lift")
    yield "RoboDesk", _describe_arm("robodesk", "robodesk-tv")


def _describe_walker() -> str:
    try:
        requirements.require("dm_control")
    except AllweatherError as error:
        return f"walker-walk: {error}"
    envs = {
        "fast": make("walker-walk"),
        "foreground": make("walker-walk", scene="foreground"),
        "exact": make("walker-walk", render="exact"),
    }
    rates = ", ".join(f"{_frame_rate(env):.0f} {name}" for name, env in envs.items())
    return f"{rates} (walker, 84 px)"


def _describe_arm(simulator: str, task: str) -> str:
    try:
        requirements.require(simulator)
        env = make(task)
    except AllweatherError as error:
        return f"{task}: {error}"
    side = env.observation_space.sample().shape[0]
    version = requirements.installed(simulator)
    return f"{version}; {_frame_rate(env):.0f} frames/s ({task}, {side} px)"


def _frame_rate(env: gym.Env) -> float:
    env.reset(seed=0)
    return 1 / seconds_per_call(env.unwrapped.render, 0.3)
