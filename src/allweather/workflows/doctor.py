"""`doctor`: what this machine can do."""

import importlib.util
from collections.abc import Iterator

from allweather.compute.devices import describe_device, has_bfloat16, pick_device
from allweather.core.errors import AllweatherError
from allweather.core.provenance import versions
from allweather.core.timing import seconds_per_call
from allweather.envs import requirements
from allweather.envs.mujoco.gl import describe_gl
from allweather.envs.tasks import make


def doctor() -> Iterator[tuple[str, str]]:
    """Reports the versions, the device, the GL renderer the frame rate and the optional simulators.

    Yields:
        Each finding as it is made, so that those before a failure are still seen.
    """
    yield "Versions", ", ".join(f"{name} {version}" for name, version in versions().items())
    device = pick_device("auto")
    precision = "bfloat16" if has_bfloat16(device) else "float32"
    yield "Device", f"{device.type}: {describe_device(device)}; trains in {precision}"
    has_video = importlib.util.find_spec("av") is not None
    yield (
        "Video",
        "PyAV is installed" if has_video else "no PyAV: pip install av, or use --no-video",
    )
    yield "Renderer", describe_gl()
    rates = []
    for name, env in {
        "fast": make("walker-walk"),
        "foreground": make("walker-walk", scene="foreground"),
        "exact": make("walker-walk", render="exact"),
    }.items():
        env.reset(seed=0)
        rates.append(f"{1 / seconds_per_call(env.unwrapped.render, 0.3):.0f} {name}")
    yield "Frames/s", f"{', '.join(rates)} (walker, 84 px)"
    yield "robosuite", _optional("robosuite", "robosuite-lift")
    yield "RoboDesk", _optional("robodesk", "robodesk-tv")


def _optional(simulator: str, task: str) -> str:
    if not requirements.installed(simulator):
        return f"not installed. {requirements.INSTALL}"
    try:
        env = make(task)
    except AllweatherError as error:
        return str(error)
    side = len(env.reset(seed=0)[0])
    rate = 1 / seconds_per_call(env.unwrapped.render, 0.3)
    return f"{requirements.installed(simulator)}; {rate:.0f} frames/s ({task}, {side} px)"
