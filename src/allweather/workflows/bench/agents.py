"""The speed of the agents' updates and actions, and the memory of a long run."""

import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import torch

from allweather.agents.registry import SHIPPED, get_agent
from allweather.agents.schedule import Schedule
from allweather.compute.acceleration import Acceleration
from allweather.core.machine import peak_memory
from allweather.rollout.runner import run_episodes
from allweather.training.loop import train_step
from allweather.training.replay import Replay
from allweather.workflows.train import resolve, train

AGENTS = tuple(name for name in SHIPPED if isinstance(get_agent(name).presets["default"], Schedule))
REPLAY_ROWS = 1000


def agent_calls(
    agent: str, device: torch.device, acceleration: Acceleration
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yields an update with its sampling, and an action, each warmed up.

    On a GPU they are of the published networks on cheetah-run, and on a CPU of the small ones on
    toy-dot.
    """
    name, preset = ("cheetah-run", "default") if device.type == "cuda" else ("toy-dot", "small")
    eager = acceleration == Acceleration()
    (stage,) = resolve(agent, name, "unused", preset=preset, device=str(device), eager=eager).stages
    learner = stage.make_learner()
    replay = Replay(REPLAY_ROWS, device)
    with stage.make_env() as env:
        (episode,) = run_episodes([env], [0], learner.explorer(0, 1), record=learner.record)
    replay.add(episode.columns() | learner.latents(episode))
    rng = np.random.default_rng(0)
    learner.counters.updates = getattr(stage.schedule, "model_only_updates", 0)  # whole updates

    def update() -> None:
        train_step(learner, replay, rng, stage.schedule.batch_size, 0.0)
        learner.counters.updates += 1

    policy = learner.policy()
    for name, call in (("update", update), ("act", lambda: policy.act(episode.rows[0]["frames"]))):
        for _ in range(10):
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
