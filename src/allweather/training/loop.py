"""The training loop: gather a round of episodes, update on the replay, log, checkpoint."""

import dataclasses
import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from allweather.agents.base import Learner, Stage
from allweather.core.optim import load_checkpoint, save_checkpoint
from allweather.core.progress import Progress, progress
from allweather.core.runs import RunFolder
from allweather.core.seeds import derive_rng, derive_seed, episode_seed
from allweather.core.weights import Weights
from allweather.rollout.runner import run_episodes
from allweather.training.replay import Replay, Shards

log = logging.getLogger(__name__)


@dataclass
class Counters:
    """How far a stage has come. All its randomness follows from these and the run's seed."""

    rounds: int = 0
    env_steps: int = 0
    agent_steps: int = 0
    updates: int = 0
    seconds: float = 0.0


def replay_rows(stage: Stage) -> int:
    """The replay's capacity: at least one round, and no more than the stage can fill."""
    round_rows = stage.episodes_per_round * (stage.episode_steps + 1)
    return max(min(stage.replay_rows, stage.env_steps + round_rows), round_rows)


def run_stage(
    stage: Stage, run: RunFolder, seed: int, device: torch.device, provenance: Mapping[str, Any]
) -> None:
    """Trains a stage from its last checkpoint, and saves its result. A finished one is skipped."""
    result = run.path / f"{stage.name}.safetensors"
    if result.exists():
        Weights.load(result, stage.name)  # names a damaged file
        log.info("%s is finished already.", result)
        return
    torch.manual_seed(derive_seed(seed, "init"))
    learner = stage.make_learner()
    checkpoint = run.path / stage.name / "checkpoint.safetensors"
    saved = load_checkpoint(checkpoint, learner, learner.optimizers)
    done = Counters(**saved)
    earlier_rows = sum(row["stage"] != stage.name for row in run.logged())
    run.rewind(earlier_rows + done.rounds)

    envs = [stage.make_env() for _ in range(stage.episodes_per_round)]
    repeat = envs[0].get_wrapper_attr("action_repeat")
    replay = Replay(replay_rows(stage))
    shards = Shards(run.path / stage.name / "replay", replay, done.rounds)

    with progress(f"Training the {stage.name}", stage.env_steps, done.env_steps) as bar:
        while done.env_steps < stage.env_steps:
            started = time.monotonic()
            first = done.rounds * len(envs)
            seeds = [episode_seed(seed, f"train/{stage.name}", first + i) for i in range(len(envs))]
            episodes = list(
                run_episodes(
                    envs,
                    seeds,
                    learner.explorer(done.env_steps / stage.env_steps, len(envs)),
                    see=learner.see,
                    record=learner.record,
                    max_steps=stage.episode_steps,
                )
            )
            columns = [episode.columns() for episode in episodes]
            for episode_columns in columns:
                replay.add(episode_columns)
            steps = sum(episode.length for episode in episodes)
            reward = sum(episode.total_reward for episode in episodes) / (steps * repeat)
            bar.update(done.env_steps, f"reward per env step {reward:.3f}")

            metrics = _learn(stage, learner, replay, done, steps, repeat, seed, device, bar)
            done.rounds += 1
            done.agent_steps += steps
            done.env_steps += steps * repeat
            done.seconds += time.monotonic() - started
            shards.add(done.rounds - 1, columns)
            counters = dataclasses.asdict(done)
            run.log({"stage": stage.name, **counters, "reward_per_env_step": reward, **metrics})
            save_checkpoint(checkpoint, learner, learner.optimizers, **counters)
            shards.prune()

    weights = learner.export()
    facts = {**provenance, "budget": dataclasses.asdict(done), **weights.provenance}
    dataclasses.replace(weights, provenance=facts).save(result, half=True)
    shutil.rmtree(run.path / stage.name / "replay")
    log.info("Saved %s.", result)


def _learn(
    stage: Stage,
    learner: Learner,
    replay: Replay,
    done: Counters,
    steps: int,
    repeat: int,
    seed: int,
    device: torch.device,
    bar: Progress,
) -> dict[str, float]:
    """Makes the updates that `steps` new agent steps earn, and returns their mean metrics."""
    rng = derive_rng(seed, stage.name, "replay", done.rounds)
    torch.manual_seed(derive_seed(seed, stage.name, "updates", done.rounds))
    updates = round((done.agent_steps + steps) * stage.updates_per_step) - done.updates
    metrics = defaultdict(list)
    for env_steps in done.env_steps + np.linspace(0, steps * repeat, updates, endpoint=False):
        windows = replay.sample(rng, stage.batch_size, *learner.window)
        batch = {name: torch.from_numpy(array).to(device) for name, array in windows.items()}
        for name, value in learner.update(
            batch, min(float(env_steps) / stage.env_steps, 1)
        ).items():
            metrics[name].append(value)
        bar.update(env_steps)
    done.updates += updates
    return {name: torch.stack(values).mean().item() for name, values in metrics.items()}
