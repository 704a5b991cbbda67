"""The loop of a fit, within a budget in steps or in minutes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.models.monitor import Monitor
from allweather.compute.optim import restore_checkpoint, save_checkpoint
from allweather.compute.weights import Weights
from allweather.core.interrupts import SAVE_AND_STOP
from allweather.core.progress import progress as progress_bar
from allweather.core.runs import RunFolder
from allweather.core.seeds import derive_seed
from allweather.fitting.validation import headline
from allweather.media.panels import write_picture

SECONDS_BETWEEN_CHECKPOINTS = 20
# The monitor learns on this share of the frames that the adapter did.
MONITOR_SHARE = 0.06
MAX_MONITOR_FRAMES = 8192


class Fit(Protocol):
    """A network in training, with its data.

    Attributes:
        trainer: A module whose `state_dict` resumes the fit. It has the `net`, its `optimizer`, the
            `recipe`, the `seed` and the `batch_size`.
        checks: The shares of the budget at which to validate. The last is 1.
        monitor_cost: What a frame costs the monitor, beside its cost in training.
    """

    @property
    def trainer(self) -> Any: ...
    @property
    def checks(self) -> Sequence[float]: ...
    @property
    def monitor_cost(self) -> float: ...

    def update(self, step: int, progress: float) -> Tensor:
        """Makes update number `step`, at `progress` in [0, 1], and returns its loss."""

    def validate(self, updates: int, is_last: bool) -> tuple[dict[str, Any], np.ndarray]:
        """Returns scores and a picture. `updates` is how many the whole fit is likely to make."""

    def describe(self) -> dict[str, Any]:
        """What its weight file must tell to rebuild the network."""


@dataclass
class Counters:
    updates: int = 0
    seconds: float = 0.0
    validations: int = 0
    validation_seconds: float = 0.0
    finished: bool = False


def train(fit: Fit, run: RunFolder, minutes: float | None, started: float) -> Counters:
    """Updates until the budget is used, and validates on the way."""
    trainer = fit.trainer
    checkpoint = run.path / "checkpoint.safetensors"
    counters = Counters()
    if checkpoint.exists():
        saved = Weights.load(checkpoint, "checkpoint")
        restore_checkpoint(saved, trainer, trainer.optimizer.parts)
        counters = Counters(**saved.config)
    run.rewind(counters.validations)
    # Before its checkpoint, a resumed run has validated if that was due.
    checked = counters.updates if counters.validations else None
    started -= counters.seconds
    last_checkpoint = time.monotonic()
    losses: list[torch.Tensor] = []

    def budget_used() -> float:
        counters.seconds = time.monotonic() - started
        if minutes is None:
            return counters.updates / trainer.recipe.steps
        # The last validation, the monitor and the saving are inside the budget too.
        reserve = 2 * counters.validation_seconds
        if trainer.recipe.monitor:
            share = min(
                MONITOR_SHARE, MAX_MONITOR_FRAMES / (counters.updates * trainer.batch_size + 1)
            )
            reserve += fit.monitor_cost * share * counters.seconds
        usable = 60 * minutes - min(reserve, 12 * minutes)
        return min(counters.seconds / usable, 1.0) if counters.updates else 0.0

    def validate(progress: float) -> str:
        expected = counters.updates / max(progress, 1e-9) if minutes else trainer.recipe.steps
        metrics, picture = fit.validate(round(expected), counters.finished)
        write_picture(run.path / "panels" / f"{counters.validations:02d}.png", picture)
        loss = torch.stack(losses).mean().item() if losses else None
        losses.clear()
        run.log({"updates": counters.updates, "seconds": counters.seconds, "loss": loss, **metrics})
        counters.validations += 1
        counters.validation_seconds = time.monotonic() - started - counters.seconds
        return headline(metrics)

    with progress_bar("Fitting the adapter", 1.0, budget_used()) as bar:
        while not counters.finished:
            progress = budget_used()
            counters.finished = progress >= 1
            check = fit.checks[min(counters.validations, len(fit.checks) - 1)]
            due = counters.finished or (progress >= check and counters.updates != checked)
            bar.update(progress, validate(progress) if due else None)
            stopping = SAVE_AND_STOP.is_set()
            if due or stopping or time.monotonic() - last_checkpoint > SECONDS_BETWEEN_CHECKPOINTS:
                save_checkpoint(checkpoint, trainer, trainer.optimizer.parts, **vars(counters))
                last_checkpoint = time.monotonic()
            if stopping:
                raise KeyboardInterrupt
            if not counters.finished:
                losses.append(fit.update(counters.updates, progress))
                counters.updates += 1
    counters.seconds = time.monotonic() - started
    return counters


def learn_monitor(trainer: Any, features: list[Tensor], targets: list[Tensor]) -> Monitor:
    """Fits a monitor to batches of evidence and of goodness."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(trainer.seed, "monitor"))
        monitor = Monitor(trainer.net.shape.widths[-1])
    monitor.learn(torch.cat(features).cpu(), torch.cat(targets).cpu())
    return monitor
