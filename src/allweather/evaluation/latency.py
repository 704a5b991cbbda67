"""How long the adapter and the policy hold up a step of a deployed loop."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from allweather.adapter.adapt import RestoreTransform
from allweather.compute.devices import describe_device
from allweather.core.seeds import episode_seed
from allweather.evaluation.film import frame_seconds
from allweather.evaluation.protocol import Protocol
from allweather.rollout.policy import RandomPolicy
from allweather.rollout.runner import run_episodes
from allweather.wrappers.transform import Sample

STEPS = 20
MAX_SECONDS = 2.0
WARM_UP_STEPS, TIMED_STEPS = 5, 100


@dataclass(frozen=True)
class Latency:
    """The adapter's time for all cameras of one episode, from observation to observation.

    Attributes:
        median_ms: For one agent step.
        slowest_ms: The longest of the `steps` that were timed.
        frames: How many frames each camera gives in a step, which is over 1 under a frame skip.
        step_ms: How long a step lasts in the environment's own time, if it tells.
    """

    median_ms: float
    slowest_ms: float
    steps: int
    cameras: int
    frames: int
    step_ms: float | None
    hardware: str

    @property
    def is_too_slow(self) -> bool:
        return self.step_ms is not None and self.median_ms > self.step_ms


def measure_latency(protocol: Protocol, suite: str) -> Latency:
    """Times the adapter on the frames of a lone episode with random actions, as `Adapt` runs it."""
    assert protocol.adapter
    task = protocol.task
    transform = RestoreTransform(protocol.adapter, task.cameras, protocol.fallback)
    seconds: dict[int, list[float]] = defaultdict(list)

    def watch(samples: Sequence[Sample]) -> None:
        (sample,) = samples
        started = time.perf_counter()
        transform([Sample(0, sample.obs, sample.info, sample.is_first)])
        seconds[sample.added.get("step", len(seconds))].append(time.perf_counter() - started)

    def timed() -> list[list[float]]:
        return [times for step, times in seconds.items() if step]  # the reset warms it up

    def is_enough() -> bool:
        return sum(map(sum, timed())) > MAX_SECONDS

    seeds, policy = [episode_seed(protocol.seed, "latency", 0)], RandomPolicy(task.action_space)
    with task.make(protocol.env_config(protocol.condition(suite, adapted=True))) as env:
        list(
            run_episodes([env], seeds, policy, transforms=[watch], max_steps=STEPS, until=is_enough)
        )
    ms = [1000 * sum(times) for times in timed()]
    frames, period = statistics.median_high(map(len, timed())), frame_seconds(protocol)
    return Latency(
        median_ms=statistics.median(ms),
        slowest_ms=max(ms),
        steps=len(ms),
        cameras=len(task.cameras),
        frames=frames,
        step_ms=1000 * period * frames if period else None,
        hardware=describe_device(protocol.adapter.device),
    )


def measure_steps(protocol: Protocol, suite: str) -> dict[str, Any]:
    """Times the policy, the adapter and both in a lone episode, as a mean and a deviation in ms.

    The policy's time holds all that it does, such as FTR's segmenting or PAD's update.
    """
    task, condition = protocol.task, protocol.condition(suite, bool(protocol.adapter))
    restore = protocol.adapter and RestoreTransform(
        protocol.adapter, task.cameras, protocol.fallback
    )
    policy_ms: list[float] = []
    adapter_ms: list[float] = [0.0]
    shown_at = 0.0

    def repair(samples: Sequence[Sample]) -> None:
        if restore:
            started = time.perf_counter()
            restore(samples)
            adapter_ms[-1] += 1000 * (time.perf_counter() - started)

    def shown(samples: Sequence[Sample]) -> None:
        nonlocal shown_at
        shown_at = time.perf_counter()

    def acted(episodes: int) -> None:
        policy_ms.append(1000 * (time.perf_counter() - shown_at))
        adapter_ms.append(0.0)

    with task.make(protocol.env_config(condition)) as env:
        seeds = [episode_seed(protocol.seed, "latency", 0)]
        options: dict[str, Any] = {"transforms": [repair], "watch_policy": shown, "on_step": acted}
        list(
            run_episodes(
                [env], seeds, protocol.policy, max_steps=WARM_UP_STEPS + TIMED_STEPS, **options
            )
        )
    first = min(WARM_UP_STEPS, len(policy_ms) - 1)
    policy, adapter = np.array([policy_ms, adapter_ms[:-1]])[:, first:]
    parts = {"policy": policy, "adapter": adapter, "total": policy + adapter}
    return {name: [ms.mean(), ms.std()] for name, ms in parts.items()}
