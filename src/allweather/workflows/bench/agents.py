"""The speed of the agents' updates and actions, and the memory of a long run."""

import functools
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import torch

from allweather.agents.registry import SHIPPED, get_agent
from allweather.agents.setup import Setup
from allweather.compute.acceleration import Acceleration
from allweather.core.machine import peak_memory
from allweather.envs.make import find_task
from allweather.envs.task import EnvConfig
from allweather.rollout.runner import run_episodes
from allweather.training.loop import train_step
from allweather.training.replay import Replay
from allweather.workflows.train import train

AGENTS = tuple(name for name in SHIPPED if "small" in get_agent(name).presets)
WARM_UP = 10
REPLAY_ROWS = 1000


def agent_calls(
    agent: str, device: torch.device, acceleration: Acceleration
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yields an update with its sampling, and an action, each warmed up.

    On a GPU they are of the published networks on cheetah-run, and on a CPU of the small ones on
    toy-dot.
    """
    name, preset = ("cheetah-run", "default") if device.type == "cuda" else ("toy-dot", "small")
    entry = get_agent(agent)
    settings = entry.presets[preset]
    task = find_task(name)
    setup = Setup.of(
        task,
        EnvConfig(),
        settings.frame_size(task.size),
        settings.repeat(task),
        device=device,
        acceleration=acceleration,
    )
    (stage,) = entry.stages(settings.for_task(setup), setup)
    learner = stage.make_learner()
    replay = Replay(REPLAY_ROWS, device)
    with stage.make_env() as env:
        (episode,) = run_episodes([env], [0], learner.explorer(0, 1), record=learner.record)
    replay.add(episode.columns() | learner.latents(episode))
    rng = np.random.default_rng(0)
    learner.counters.updates = getattr(settings, "model_only_updates", 0)  # time whole updates

    def update() -> None:
        train_step(learner, replay, rng, stage.batch_size, 0.0)
        learner.counters.updates += 1

    policy = learner.policy()
    frame = episode.rows[0]["frames"]
    for name, call in (("update", update), ("act", functools.partial(policy.act, frame))):
        for _ in range(WARM_UP):
            call()
        yield f"{name}, {agent} {preset}", call


def memory_growth(device: str) -> list[str]:
    """Trains until a replay has filled twice, then anew until it has filled twenty times."""
    peaks = []
    for fills in (2, 20):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"env_steps": fills * REPLAY_ROWS, "replay_rows": REPLAY_ROWS}
            settings |= {"envs": 8, "log_every": REPLAY_ROWS // 2, "eval_every": 0}
            options: dict = {"preset": "debug", "size": 84, "updates_per_step": 0.02, **settings}
            train("drqv2", "toy-dot", folder, device=device, workers=0, **options)
        peaks.append(peak_memory())
    if peaks[0] is None or peaks[1] is None:
        return []
    return [
        f"Peak memory of training: {peaks[0] / 2**20:.0f} MiB after filling the replay twice, and "
        f"{peaks[1] / 2**20:.0f} MiB after twenty times"
    ]
