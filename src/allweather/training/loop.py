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
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from allweather.agents.base import Counters, Learner, Metrics, Stage
from allweather.compute.optim import restore_checkpoint, save_checkpoint
from allweather.compute.weights import Weights
from allweather.core.interrupts import SAVE_AND_STOP
from allweather.core.machine import check_fits, cpu_cores
from allweather.core.progress import Progress
from allweather.core.progress import progress as progress_bar
from allweather.core.runs import RunFolder
from allweather.core.seeds import derive_rng, derive_seed, episode_seed
from allweather.rollout.runner import Columns, Episode, run_episodes
from allweather.rollout.workers import open_envs
from allweather.training.logger import MetricsLogger
from allweather.training.plan import Plan
from allweather.training.replay import Replay, Shards
from allweather.wrappers.transform import Transform

log = logging.getLogger(__name__)

# A log row is followed by a checkpoint unless those would take more than this share of the time.
CHECKPOINT_SHARE = 0.05
ROUND_UPDATES = 100  # on stored episodes

_CONDITIONS = ("suite", "scene", "adapter", "adapter_output", "data")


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


def check_replay_fits(plan: Plan, stage: Stage) -> None:
    """Refuses a replay that the host's memory cannot hold."""
    fix = "Lower --replay-rows or --size." if stage.online else "Make it or the frames smaller."
    check_fits("The replay", plan.replay_rows(stage) * stage.row_bytes, fix)


def open_replay(plan: Plan, stage: Stage) -> Replay:
    """States the replay's size, and claims that on the GPU if half of its free memory will do."""
    rows, device = plan.replay_rows(stage), plan.setup.device
    size, replay = rows * stage.row_bytes, None
    if device.type == "cuda" and size <= torch.cuda.mem_get_info(device)[0] / 2:
        with contextlib.suppress(torch.OutOfMemoryError):  # another job was quicker
            replay = Replay(rows, device, claim=size)
    if replay is None:
        check_replay_fits(plan, stage)
        replay = Replay(rows)
    place = " of the GPU" if replay.device.type == "cuda" else ""
    log.info("The %s's replay takes up to %.0f MiB%s.", stage.name, math.ceil(size / 2**20), place)
    return replay


def run_stage(plan: Plan, stage: Stage, run: RunFolder, facts: Mapping[str, Any]) -> None:
    """Trains a stage from its last checkpoint, and saves its result. A finished one is skipped."""
    result = run.path / f"{stage.name}.safetensors"
    if result.exists():
        Weights.load(result, stage.name)  # names a damaged file
        log.info("%s is finished already.", result)
        return
    trainer = Trainer(plan, stage, run)
    evaluates_here = trainer.cfg.eval_every and not trainer.evaluations
    count = max(trainer.cfg.envs, trainer.cfg.eval_episodes if evaluates_here else 0)
    # On a CPU the updates use every core already.
    workers = min(count, cpu_cores() - 1) if plan.setup.device.type == "cuda" else 0
    with (
        contextlib.closing(trainer.logger),
        open_envs(stage.make_env, count, workers if plan.workers is None else plan.workers) as envs,
        progress_bar(f"Training the {stage.name}", 1.0, trainer.progress()) as bar,
    ):
        trainer.train(envs, bar)

    weights = trainer.learner.export()
    counters = trainer.counters
    facts = {**facts, "budget": vars(counters), **weights.provenance}
    config = weights.config
    if stage.name == "policy":
        trained = {key: plan.config[key] for key in _CONDITIONS}
        config = {
            "agent": plan.config["agent"],
            "interface": plan.setup.interface and dataclasses.asdict(plan.setup.interface),
            "trained": trained | {"fixed_pixels": plan.setup.config.fixed_pixels},
            **config,
        }
    weights = dataclasses.replace(weights, kind=stage.name, config=config, provenance=facts)
    weights.save(result, half=True)
    if not stage.online:
        shutil.rmtree(run.path / stage.name / "replay")
    if not counters.updates:
        log.warning("The budget ran out before the first update, so nothing was learnt.")
    summary = f"{counters.env_steps} env steps, {counters.updates} updates{trainer.score}"
    log.info("Saved %s: %s.", result, summary)


class Trainer:
    """A stage, from its last checkpoint on. On stored episodes, its rounds are updates alone."""

    shards: Shards | None = None

    def __init__(self, plan: Plan, stage: Stage, run: RunFolder) -> None:
        self.plan = plan
        self.stage = stage
        self.cfg = stage.schedule
        self.seed = plan.config["seed"]
        self.repeat = plan.config["action_repeat"]
        share = self.cfg.env_steps / sum(other.schedule.env_steps for other in plan.stages)
        self.max_seconds = 60 * (plan.config["minutes"] or math.inf) * share
        self.score = ""
        self.evaluations = plan.evaluations if stage.name == "policy" else {}
        torch.manual_seed(derive_seed(self.seed, "init"))
        learner: Any = stage.make_learner()
        self.learner: Learner = learner
        if plan.start and stage.name == "policy":
            plan.start.fill(learner)
        self.checkpoint = run.path / stage.name / "checkpoint.safetensors"
        saved = None
        if self.checkpoint.exists():
            saved = Weights.load(self.checkpoint, "checkpoint", plan.config["agent"])
        self.counters = learner.counters = Counters(**saved.config) if saved else Counters()
        self.replay = open_replay(plan, stage)
        if plan.data:
            episodes: Any = map(learner.stored, plan.data.read(learner.net.size))
        else:
            folder = run.path / stage.name / "replay"
            self.shards = Shards(folder, self.replay.capacity, self.counters.rounds)
            episodes = self.shards.read()
        for episode in episodes:
            self.replay.add(episode)
        if saved:
            log.info("Carrying on from %(env_steps)d env steps, %(updates)d updates.", saved.config)
            restore_checkpoint(saved, learner, learner.optimizers)
            self.replay.restore(saved.part("extra").tensors)
            if self.shards:
                self.shards.prune()
        self.logger = MetricsLogger(run, stage.name, self.counters, plan.tensorboard)
        self._unsaved: list[Columns] = []
        self._next_checkpoint = 0.0

    def progress(self, env_steps: float | None = None) -> float:
        """The share that is gone of the budget in steps or of that in time, whichever is more."""
        share = (self.counters.env_steps if env_steps is None else env_steps) / self.cfg.env_steps
        if self.plan.data:
            share = self.counters.updates / self.plan.config["updates"]
        return min(max(share, self.counters.seconds / self.max_seconds), 1.0)

    def train(self, envs: Sequence[gym.Env], bar: Progress) -> None:
        """Spends the rest of the budget."""
        self._bar = bar
        self._started = time.monotonic() - self.counters.seconds
        while self.progress() < 1:
            number = self.counters.rounds
            self._rng = derive_rng(self.seed, self.stage.name, "replay", number)
            torch.manual_seed(derive_seed(self.seed, self.stage.name, "updates", number))
            before = self.counters.env_steps
            if self.plan.data:
                while self.counters.updates < ROUND_UPDATES * (number + 1) and self.progress() < 1:
                    self._update(self.progress())
            else:
                self._round(envs[: self.cfg.envs])
            self.counters.rounds += 1
            evaluates = self._is_due(self.cfg.eval_every, before)
            if evaluates or self.plan.data or self._is_due(self.cfg.log_every, before):
                self._log(self._evaluate(envs) if evaluates else {})
            if SAVE_AND_STOP.is_set() and self.progress() < 1:
                if self._unsaved:
                    self._log({})
                self._save()
                raise KeyboardInterrupt

    def _round(self, envs: Sequence[gym.Env]) -> None:
        numbers = range(self.counters.rounds * len(envs), (self.counters.rounds + 1) * len(envs))
        for episode in run_episodes(
            envs,
            [episode_seed(self.seed, f"train/{self.stage.name}", number) for number in numbers],
            self.learner.explorer(self.progress(), len(envs)),
            transforms=self.stage.transforms,
            preprocess=self.learner.preprocess,
            record=self.learner.record,
            max_steps=self.cfg.episode_steps,
            on_step=self._on_step,
            until=self._out_of_time,
        ):
            self.learner.end_episode(episode)
            self._unsaved.append(episode.columns())
            self.replay.add(self._unsaved[-1] | self.learner.latents(episode))
            if not self._out_of_time():
                self.logger.episodes.append((episode.total_reward, episode.length * self.repeat))
        self._learn()

    def _is_due(self, every: int, before: int) -> bool:
        env_steps = self.counters.env_steps
        return every > 0 and (self.progress() >= 1 or env_steps // every > before // every)

    def _on_step(self, episodes: int) -> None:
        self.counters.agent_steps += episodes
        self.counters.env_steps += episodes * self.repeat
        self._tick()
        if self.stage.online:
            self._bar.update(self.progress())
            self._learn()

    def _learn(self) -> None:
        """Makes the updates that are due after the steps so far."""
        counters = self.counters
        is_filled = len(self.replay) >= self.learner.sampler.min_rows
        if counters.agent_steps < self.cfg.warmup_steps or not is_filled:
            return
        due = round((counters.agent_steps - self.cfg.warmup_steps) * self.cfg.updates_per_step)
        while counters.updates < self.cfg.first_updates + due and not self._out_of_time():
            # Updates that follow their round count as spread over it.
            env_steps = None if self.stage.online else counters.env_steps * counters.updates / due
            self._update(self.progress(env_steps))

    def _update(self, progress: float) -> None:
        metrics = train_step(self.learner, self.replay, self._rng, self.cfg.batch_size, progress)
        self.logger.add_update(metrics)
        self.counters.updates += 1
        self._tick()
        self._bar.update(progress)

    def _evaluate(self, envs: Sequence[gym.Env]) -> dict[str, list[Episode]]:
        """Returns the episodes of each suite. Those in the run's own conditions come under ""."""
        if not self.evaluations:
            return {"": self._play(envs, self.stage.transforms)}
        evaluated = {}
        for suite, setup in self.evaluations.items():
            with open_envs(setup.env_factory(), self.cfg.eval_episodes, workers=0) as others:
                evaluated[suite] = self._play(others, setup.transforms())
        return evaluated

    def _play(self, envs: Sequence[gym.Env], transforms: Sequence[Transform]) -> list[Episode]:
        """Plays the same episodes each time. `evaluate` never meets their seeds."""
        episodes = run_episodes(
            envs,
            [episode_seed(self.seed, "train/check", i) for i in range(self.cfg.eval_episodes)],
            self.learner.policy(),
            transforms=transforms,
            max_steps=self.cfg.episode_steps,
            on_step=lambda _: self._bar.update(self.progress(), "evaluating"),
        )
        return list(episodes)

    def _log(self, evaluated: Mapping[str, Sequence[Episode]]) -> None:
        self._tick()
        row = self.logger.write(self.counters, evaluated)
        if self.shards:
            self.shards.add(self.counters.rounds - 1, self._unsaved)
            self._unsaved = []
        if evaluated:
            self.score = f", last evaluation {row['eval_return']:.1f}"
            if note := self.learner.policy().note:
                self.score += f" with {note}"
        note = f"return {row['return']:.1f}{self.score}" if "return" in row else ""
        self._bar.update(self.progress(), note)
        if self.progress() >= 1 or time.monotonic() >= self._next_checkpoint:
            self._save()

    def _save(self) -> None:
        started = time.monotonic()
        learner = self.learner
        extra = self.replay.state(learner.sampler.latents)
        save_checkpoint(self.checkpoint, learner, learner.optimizers, extra, **vars(self.counters))
        if self.shards:
            self.shards.prune()
        self._next_checkpoint = started + (time.monotonic() - started) / CHECKPOINT_SHARE

    def _tick(self) -> None:
        self.counters.seconds = time.monotonic() - self._started

    def _out_of_time(self) -> bool:
        return self.counters.seconds >= self.max_seconds
