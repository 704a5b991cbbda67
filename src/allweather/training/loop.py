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
from allweather.core.progress import Progress
from allweather.core.progress import progress as progress_bar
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
        agent: The name of the agent that it is a stage of.
        seed: Fixes the initial weights, the episodes and the batches.
        repeat: Env steps to an agent step.
        replay_device: Where the replay lives.
        workers: Processes that step the environments, or 0 for none.
        seconds: A budget beside the one in env steps.
        tensorboard: Whether to write its files too.
        prepare: Is given the new learner, before any checkpoint is loaded.
        config: What the result's config holds beside the learner's.
        provenance: What its provenance holds beside the budget.
    """

    agent: str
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
    batch = learner.sampler.sample(replay, rng, batch_size)
    device = next(learner.parameters()).device
    metrics = learner.update({name: column.to(device) for name, column in batch.items()}, progress)
    if learner.sampler.latents:
        replay.write_back(learner.new_latents)
    return metrics


def run_stage(
    stage: Stage,
    run: RunFolder,
    cfg: StageConfig,
    make_trainer: Callable[[Stage, RunFolder, StageConfig], "Trainer"],
) -> None:
    """Trains a stage from its last checkpoint, and saves its result. A finished one is skipped."""
    result = run.path / f"{stage.name}.safetensors"
    if result.exists():
        Weights.load(result, stage.name)  # names a damaged file
        log.info("%s is finished already.", result)
        return
    trainer = make_trainer(stage, run, cfg)
    count = max(stage.episodes_per_round, stage.eval_episodes if stage.eval_every else 0)
    with (
        contextlib.closing(trainer.logger),
        open_envs(stage.make_env, count, cfg.workers) as envs,
        progress_bar(f"Training the {stage.name}", 1.0, trainer.progress()) as bar,
    ):
        trainer.train(envs, bar)

    weights = trainer.learner.export()
    counters = trainer.counters
    facts = {**cfg.provenance, "budget": dataclasses.asdict(counters), **weights.provenance}
    config = {**cfg.config, **weights.config}
    dataclasses.replace(weights, config=config, provenance=facts).save(result, half=True)
    if not stage.online:
        shutil.rmtree(run.path / stage.name / "replay")
    if not counters.updates:
        log.warning("The budget ran out before the first update, so nothing was learnt.")
    summary = f"{counters.env_steps} env steps, {counters.updates} updates{trainer.score}"
    log.info("Saved %s: %s.", result, summary)


class Trainer:
    """A stage, from its last checkpoint on."""

    def __init__(self, stage: Stage, run: RunFolder, cfg: StageConfig) -> None:
        self.stage = stage
        self.cfg = cfg
        self.score = ""
        torch.manual_seed(derive_seed(cfg.seed, "init"))
        self.learner = learner = stage.make_learner()
        if cfg.prepare:
            cfg.prepare(learner)
        self.checkpoint = run.path / stage.name / "checkpoint.safetensors"
        saved = None
        if self.checkpoint.exists():
            saved = Weights.load(self.checkpoint, "checkpoint", cfg.agent)
        self.counters = learner.counters = Counters(**saved.config) if saved else Counters()
        self.replay = self._open_replay(run)
        if saved:
            log.info("Carrying on from %(env_steps)d env steps, %(updates)d updates.", saved.config)
            restore_checkpoint(saved, learner, learner.optimizers)
            self.replay.restore(saved.part("extra").tensors)
            self._prune()
        self.logger = MetricsLogger(run, stage.name, self.counters, cfg.tensorboard)
        self._unsaved: list[Columns] = []
        self._next_checkpoint = 0.0

    def progress(self, env_steps: float | None = None) -> float:
        """The share that is gone of the budget in steps or of that in time, whichever is more."""
        steps = (self.counters.env_steps if env_steps is None else env_steps) / self.stage.env_steps
        return min(max(steps, self.counters.seconds / self.cfg.seconds), 1.0)

    def train(self, envs: Sequence[gym.Env], bar: Progress) -> None:
        """Spends the rest of the budget."""
        self._start_clock(bar)
        while self.progress() < 1:
            before = self.counters.env_steps
            self._round(envs[: self.stage.episodes_per_round])
            is_last = self.progress() >= 1
            evaluates, logs = (
                every and (is_last or self.counters.env_steps // every > before // every)
                for every in (self.stage.eval_every, self.stage.log_every)
            )
            if evaluates or logs:
                self._log(self._evaluate(envs) if evaluates else [])

    def _open_replay(self, run: RunFolder) -> Replay:
        replay = Replay(replay_rows(self.stage, self.cfg.repeat), self.cfg.replay_device)
        folder = run.path / self.stage.name / "replay"
        self.shards = Shards(folder, replay.capacity, self.counters.rounds)
        for episode in self.shards.read():
            replay.add(episode)
        return replay

    def _start_clock(self, bar: Progress) -> None:
        self._bar = bar
        self._started = time.monotonic() - self.counters.seconds

    def _seed_round(self) -> None:
        number = self.counters.rounds
        self._rng = derive_rng(self.cfg.seed, self.stage.name, "replay", number)
        torch.manual_seed(derive_seed(self.cfg.seed, self.stage.name, "updates", number))

    def _round(self, envs: Sequence[gym.Env]) -> None:
        stage = self.stage
        seed = self.cfg.seed
        self._seed_round()
        first = self.counters.rounds * len(envs)
        for episode in run_episodes(
            envs,
            [episode_seed(seed, f"train/{stage.name}", first + i) for i in range(len(envs))],
            self.learner.explorer(self.progress(), len(envs)),
            transforms=stage.transforms,
            preprocess=self.learner.preprocess,
            record=self.learner.record,
            max_steps=stage.episode_steps,
            on_step=self._on_step,
            until=self._out_of_time,
        ):
            self._unsaved.append(episode.columns())
            self.replay.add(self._unsaved[-1] | self.learner.latents(episode))
            if not self._out_of_time():
                self.logger.add_episode(episode, self.cfg.repeat)
        self._learn()
        self.counters.rounds += 1

    def _on_step(self, episodes: int) -> None:
        self.counters.agent_steps += episodes
        self.counters.env_steps += episodes * self.cfg.repeat
        self._tick()
        if self.stage.online:
            self._bar.update(self.progress())
            self._learn()

    def _learn(self) -> None:
        """Makes the updates that are due after the steps so far."""
        stage = self.stage
        counters = self.counters
        is_filled = len(self.replay) >= self.learner.sampler.min_rows
        if counters.agent_steps < stage.warmup_steps or not is_filled:
            return
        due = round((counters.agent_steps - stage.warmup_steps) * stage.updates_per_step)
        while counters.updates < stage.first_updates + due and not self._out_of_time():
            # Updates that follow their round count as spread over it.
            env_steps = None if stage.online else counters.env_steps * counters.updates / due
            self._update(self.progress(env_steps))

    def _update(self, progress: float) -> None:
        metrics = train_step(self.learner, self.replay, self._rng, self.stage.batch_size, progress)
        self.logger.add_update(metrics)
        self.counters.updates += 1
        self._tick()
        self._bar.update(progress)

    def _evaluate(self, envs: Sequence[gym.Env]) -> list[Episode]:
        """Plays the same episodes each time. `evaluate` never meets their seeds."""
        stage = self.stage
        seeds = [episode_seed(self.cfg.seed, "train/check", i) for i in range(stage.eval_episodes)]
        episodes = run_episodes(
            envs,
            seeds,
            self.learner.policy(),
            transforms=stage.transforms,
            max_steps=stage.episode_steps,
            on_step=lambda _: self._bar.update(self.progress(), "evaluating"),
        )
        return list(episodes)

    def _log(self, evaluated: Sequence[Episode]) -> None:
        self._tick()
        row = self.logger.write(self.counters, evaluated)
        self._store()
        if evaluated:
            self.score = f", last evaluation {row['eval_return']:.1f}"
        note = f"return {row['return']:.1f}{self.score}" if "return" in row else ""
        self._bar.update(self.progress(), note)
        if self.progress() >= 1 or time.monotonic() >= self._next_checkpoint:
            self._save()

    def _store(self) -> None:
        self.shards.add(self.counters.rounds - 1, self._unsaved)
        self._unsaved = []

    def _prune(self) -> None:
        self.shards.prune()

    def _save(self) -> None:
        started = time.monotonic()
        learner = self.learner
        extra = self.replay.state(learner.sampler.latents)
        save_checkpoint(self.checkpoint, learner, learner.optimizers, extra, **vars(self.counters))
        self._prune()
        self._next_checkpoint = started + (time.monotonic() - started) / CHECKPOINT_SHARE

    def _tick(self) -> None:
        self.counters.seconds = time.monotonic() - self._started

    def _out_of_time(self) -> bool:
        return self.counters.seconds >= self.cfg.seconds
