"""`doctor`: what this machine can do."""

from collections.abc import Iterator
from typing import Any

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
    modes = {"frames/s": {}, "foreground": {"scene": "foreground"}, "exact": {"render": "exact"}}
    yield "dm_control", _frame_rates("dm_control", "walker-walk", modes)
    yield "robosuite", _frame_rates("robosuite", "robosuite-lift", {"frames/s": {}})
    yield "RoboDesk", _frame_rates("robodesk", "robodesk-tv", {"frames/s": {}})


def _frame_rates(simulator: str, task: str, modes: dict[str, Any]) -> str:
    """Times a task's drawing with each set of options, or says why it cannot be built."""
    rates = []
    for name, options in modes.items():
        try:
            env = make(task, **options)
        except AllweatherError as error:
            return f"{task}: {error}"
        obs, _ = env.reset(seed=0)
        rates.append(f"{1 / seconds_per_call(env.unwrapped.render, 0.3):.0f} {name}")
    return f"{requirements.installed(simulator)}; {', '.join(rates)} ({task}, {len(obs)} px)"
