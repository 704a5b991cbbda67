"""The loop of a fit: updates, validations and checkpoints, within a budget."""

import time
from dataclasses import dataclass

import torch

from allweather.compute.optim import load_checkpoint, save_checkpoint
from allweather.core.progress import progress as progress_bar
from allweather.core.runs import RunFolder
from allweather.fitting.batches import cropping
from allweather.fitting.calibration import MAX_FRAMES, MONITOR_SHARE
from allweather.fitting.data import Frames
from allweather.fitting.trainer import Trainer
from allweather.fitting.validation import Validation, headline
from allweather.media.panels import write_picture

VALIDATIONS = 8
SECONDS_BETWEEN_CHECKPOINTS = 20


@dataclass
class Counters:
    updates: int = 0
    seconds: float = 0.0
    validations: int = 0
    validation_seconds: float = 0.0
    finished: bool = False


def train(
    trainer: Trainer,
    frames: Frames,
    validation: Validation,
    run: RunFolder,
    minutes: float | None,
    started: float,
) -> Counters:
    """Updates until the budget is used. Validates at the start, the end and evenly between."""
    checkpoint = run.path / "checkpoint.safetensors"
    counters = Counters(**load_checkpoint(checkpoint, trainer, trainer.optimizer.parts))
    run.rewind(counters.validations)
    started -= counters.seconds
    last_checkpoint = time.monotonic()
    losses: list[torch.Tensor] = []
    # What a frame costs the monitor, beside its cost in training, where it may be a crop.
    size = frames.full.shape[1:3]
    cost = 0.6 if cropping(size, trainer.recipe)[0] == size else 2.0

    def budget_used() -> float:
        counters.seconds = time.monotonic() - started
        if minutes is None:
            return counters.updates / trainer.recipe.steps
        # The last validation, the monitor and the saving are inside the budget too.
        reserve = 2 * counters.validation_seconds
        if trainer.recipe.monitor:
            share = min(MONITOR_SHARE, MAX_FRAMES / (counters.updates * trainer.batch_size + 1))
            reserve += cost * share * counters.seconds
        usable = 60 * minutes - min(reserve, 12 * minutes)
        return min(counters.seconds / usable, 1.0) if counters.updates else 0.0

    def validate() -> str:
        metrics, picture = validation(trainer.net)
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
            due = progress >= min(counters.validations / VALIDATIONS, 1.0)
            bar.update(progress, validate() if due else None)
            if due or time.monotonic() - last_checkpoint > SECONDS_BETWEEN_CHECKPOINTS:
                save_checkpoint(checkpoint, trainer, trainer.optimizer.parts, **vars(counters))
                last_checkpoint = time.monotonic()
            if not counters.finished:
                losses.append(trainer.update(frames, counters.updates, progress))
                counters.updates += 1
    counters.seconds = time.monotonic() - started
    return counters
