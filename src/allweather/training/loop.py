"""The training loop: run a round of episodes, update on the replay, evaluate, log, checkpoint.

Everything random in a round follows from the seed and the round's number, and checkpoints fall
between rounds. So a resumed run goes on exactly as an unbroken one would have.
"""

import contextlib
import dataclasses
import logging
import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from allweather.agents.base import Counters, Learner, Metrics, Stage
from allweather.compute.optim import restore_checkpoint, save_checkpoint
from allweather.compute.weights import Weights
from allweather.core.progress import Progress, progress
from allweather.core.runs import RunFolder
from allweather.core.seeds import derive_rng, derive_seed, episode_seed
from allweather.rollout.runner import Columns, Episode, run_episodes
from allweather.rollout.workers import open_envs
from allweather.training.logger import MetricsLogger
from allweather.training.replay import Replay
from allweather.training.shards import Shards

log = logging.getLogger(__name__)

# A log row is followed by a checkpoint unless those would take more than this share of the time.
CHECKPOINT_SHARE = 0.05


@dataclass(frozen=True)
class StageConfig:
    """How a stage is run.

    Attributes:
        seed: Fixes the initial weights, the episodes and the batches.
        repeat: Env steps to an agent step.
        replay_device: Where the replay lives.
        workers: Processes that step the environments, or 0 for none.
        seconds: A budget beside the one in env steps.
        tensorboard: Whether to write its files too.
        prepare: Is given the new learner, before any checkpoint is loaded.
        config: What the result's config holds beside the learner's own.
        provenance: Likewise, its provenance.
    """

    seed: int
    repeat: int
    replay_device: torch.device
    workers: int
    seconds: float
    tensorboard: bool
    prepare: Callable[[Learner], None] | None
    config: Mapping[str, Any]
    provenance: Mapping[str, Any]


def replay_rows(stage: Stage, repeat: int) -> int:
    """The replay's capacity: at least one round, and no more than the stage can fill."""
    episode_rows = stage.episode_steps + 1
    round_rows = stage.episodes_per_round * episode_rows
    all_rows = math.ceil(stage.env_steps / repeat / stage.episode_steps) * episode_rows
    return max(min(stage.replay_rows, all_rows + round_rows), round_rows)


def train_step(
    learner: Learner, replay: Replay, rng: np.random.Generator, batch_size: int, progress: float
) -> Metrics:
    """Makes one update on a batch from the replay."""
    if learner.crosses_episodes:
        batch = replay.sequences(rng, batch_size, sum(learner.window) + 1)
    else:
        batch = replay.sample(rng, batch_size, *learner.window, inside=learner.whole_windows)
    device = next(learner.parameters()).device
    metrics = dict(learner.update({k: column.to(device) for k, column in batch.items()}, progress))
    if learner.latent_columns:
        replay.renew({name: metrics.pop(name) for name in learner.latent_columns})
    return metrics


def run_stage(
    stage: Stage,
    run: RunFolder,
    job: StageConfig,
    make_trainer: Callable[[Stage, RunFolder, StageConfig], "Trainer"],
) -> None:
    """Trains a stage from its last checkpoint, and saves its result. A finished one is skipped."""
    result = run.path / f"{stage.name}.safetensors"
    if result.exists():
        Weights.load(result, stage.name)  # names a damaged file
        log.info("%s is finished already.", result)
        return
    trainer = make_trainer(stage, run, job)
    count = max(stage.episodes_per_round, stage.eval_episodes if stage.eval_every else 0)
    with (
        contextlib.closing(trainer.logger),
        open_envs(stage.make_env, count, job.workers) as envs,
        progress(f"Training the {stage.name}", 1.0, trainer.spent()) as bar,
    ):
        trainer.train(envs, bar)

    weights, done = trainer.learner.export(), trainer.done
    facts = {**job.provenance, "budget": dataclasses.asdict(done), **weights.provenance}
    config = {**job.config, **weights.config}
    dataclasses.replace(weights, config=config, provenance=facts).save(result, half=True)
    if not stage.online:
        shutil.rmtree(run.path / stage.name / "replay")
    if not done.updates:
        log.warning("The budget ran out before the first update, so nothing was learnt.")
    summary = f"{done.env_steps} env steps, {done.updates} updates{trainer.score}"
    log.info("Saved %s: %s.", result, summary)


class Trainer:
    """A stage, from its last checkpoint on."""

    def __init__(self, stage: Stage, run: RunFolder, job: StageConfig) -> None:
        self.stage, self.job, self.score = stage, job, ""
        torch.manual_seed(derive_seed(job.seed, "init"))
        self.learner = learner = stage.make_learner()
        if job.prepare:
            job.prepare(learner)
        self.checkpoint = run.path / stage.name / "checkpoint.safetensors"
        saved = Weights.load(self.checkpoint, "checkpoint") if self.checkpoint.exists() else None
        done = Counters(**saved.config) if saved else Counters()
        self.done = learner.counters = done
        self.replay = self._open_replay(run)
        if saved:
            log.info("Carrying on from %d env steps, %d updates.", done.env_steps, done.updates)
            restore_checkpoint(saved, learner, learner.optimizers)
            self.replay.restore(saved.part("extra").tensors)
            self._prune()
        self.logger = MetricsLogger(run, stage.name, self.done, job.tensorboard)
        self._unsaved: list[Columns] = []
        self._next_checkpoint = 0.0

    def spent(self, env_steps: float | None = None) -> float:
        """The share that is gone of the budget in steps or of that in time, whichever is more."""
        steps = (self.done.env_steps if env_steps is None else env_steps) / self.stage.env_steps
        return min(max(steps, self.done.seconds / self.job.seconds), 1.0)

    def train(self, envs: Sequence[gym.Env], bar: Progress) -> None:
        """Spends the rest of the budget."""
        stage, done = self.stage, self.done
        self._begin(bar)
        while self.spent() < 1:
            before = done.env_steps
            self._round(envs[: stage.episodes_per_round])
            over = self.spent() >= 1
            evaluates, logs = (
                every and (over or done.env_steps // every > before // every)
                for every in (stage.eval_every, stage.log_every)
            )
            if evaluates or logs:
                self._log(self._evaluate(envs) if evaluates else [])

    def _open_replay(self, run: RunFolder) -> Replay:
        replay = Replay(replay_rows(self.stage, self.job.repeat), self.job.replay_device)
        self.shards = Shards(
            run.path / self.stage.name / "replay", replay.capacity, self.done.rounds
        )
        for episode in self.shards.read():
            replay.add(episode)
        return replay

    def _begin(self, bar: Progress) -> None:
        self._bar, self._started = bar, time.monotonic() - self.done.seconds

    def _seed_round(self) -> None:
        seed, name, number = self.job.seed, self.stage.name, self.done.rounds
        self._rng = derive_rng(seed, name, "replay", number)
        torch.manual_seed(derive_seed(seed, name, "updates", number))

    def _round(self, envs: Sequence[gym.Env]) -> None:
        stage, learner, done, seed = self.stage, self.learner, self.done, self.job.seed
        self._seed_round()
        first = done.rounds * len(envs)
        for episode in run_episodes(
            envs,
            [episode_seed(seed, f"train/{stage.name}", first + i) for i in range(len(envs))],
            learner.explorer(self.spent(), len(envs)),
            transforms=stage.transforms,
            preprocess=learner.preprocess,
            record=learner.record,
            max_steps=stage.episode_steps,
            on_step=self._on_step,
            until=self._out_of_time,
        ):
            self._unsaved.append(episode.columns())
            self.replay.add(self._unsaved[-1] | learner.latents(episode))
            if not self._out_of_time():
                self.logger.add_episode(episode, self.job.repeat)
        self._learn()
        done.rounds += 1

    def _on_step(self, episodes: int) -> None:
        self.done.agent_steps += episodes
        self.done.env_steps += episodes * self.job.repeat
        self._tick()
        if self.stage.online:
            self._bar.update(self.spent())
            self._learn()

    def _learn(self) -> None:
        """Makes the updates that the steps so far have earned."""
        stage, learner, done = self.stage, self.learner, self.done
        needed = sum(learner.window) + 1 if learner.crosses_episodes else 1
        if done.agent_steps < stage.warmup_steps or len(self.replay) < needed:
            return
        earned = round((done.agent_steps - stage.warmup_steps) * stage.updates_per_step)
        while done.updates < stage.first_updates + earned and not self._out_of_time():
            # Updates that follow their round count as spread over it.
            self._update(
                self.spent(None if stage.online else done.env_steps * done.updates / earned)
            )

    def _update(self, spent: float) -> None:
        metrics = train_step(self.learner, self.replay, self._rng, self.stage.batch_size, spent)
        self.logger.add_update(metrics)
        self.done.updates += 1
        self._tick()
        self._bar.update(spent)

    def _evaluate(self, envs: Sequence[gym.Env]) -> list[Episode]:
        """Plays the same episodes each time. `evaluate` never meets their seeds."""
        stage = self.stage
        seeds = [episode_seed(self.job.seed, "train/check", i) for i in range(stage.eval_episodes)]
        episodes = run_episodes(
            envs,
            seeds,
            self.learner.policy(),
            transforms=stage.transforms,
            max_steps=stage.episode_steps,
            on_step=lambda _: self._bar.update(self.spent(), "evaluating"),
        )
        return list(episodes)

    def _log(self, evaluated: Sequence[Episode]) -> None:
        self._tick()
        row = self.logger.write(self.done, evaluated)
        self._store()
        if evaluated:
            self.score = f", last evaluation {row['eval_return']:.1f}"
        note = f"return {row['return']:.1f}{self.score}" if "return" in row else ""
        self._bar.update(self.spent(), note)
        if self.spent() >= 1 or time.monotonic() >= self._next_checkpoint:
            self._save()

    def _store(self) -> None:
        self.shards.add(self.done.rounds - 1, self._unsaved)
        self._unsaved = []

    def _prune(self) -> None:
        self.shards.prune()

    def _save(self) -> None:
        started, learner = time.monotonic(), self.learner
        extra = self.replay.state(learner.latent_columns)
        save_checkpoint(self.checkpoint, learner, learner.optimizers, extra, **vars(self.done))
        self._prune()
        self._next_checkpoint = started + (time.monotonic() - started) / CHECKPOINT_SHARE

    def _tick(self) -> None:
        self.done.seconds = time.monotonic() - self._started

    def _out_of_time(self) -> bool:
        return self.done.seconds >= self.job.seconds
