"""The loops of a fit: the adapter's, within a budget, and then its monitor's."""

import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from allweather.adapter.models.frozen import Frozen
from allweather.adapter.models.monitor import Monitor, evidence, goodness
from allweather.compute.optim import restore_checkpoint, save_checkpoint
from allweather.compute.weights import Weights
from allweather.core.interrupts import SAVE_AND_STOP
from allweather.core.progress import progress
from allweather.core.progress import progress as progress_bar
from allweather.core.runs import RunFolder
from allweather.core.seeds import derive_rng, derive_seed
from allweather.corruptions.schedule import Chain, even_transitions
from allweather.fitting.batches import MixEntry, allocate, cropping, make_batch
from allweather.fitting.data import Frames
from allweather.fitting.trainer import Trainer
from allweather.fitting.validation import Validation, headline, mask_iou, psnr
from allweather.media.panels import write_picture

VALIDATIONS = 8
SECONDS_BETWEEN_CHECKPOINTS = 20
# The monitor learns on this share of the frames that the adapter did.
MONITOR_SHARE = 0.06
MAX_FRAMES = 8192
BATCH = 32
# The most pixels that the monitor sees, for each that as many training crops would have.
MAX_PIXEL_RATIO = 6
_PIXELS_PER_PASS = BATCH * 256 * 256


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
    counters = Counters()
    if checkpoint.exists():
        saved = Weights.load(checkpoint, "checkpoint")
        restore_checkpoint(saved, trainer, trainer.optimizer.parts)
        counters = Counters(**saved.config)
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
            stopping = SAVE_AND_STOP.is_set()
            if due or stopping or time.monotonic() - last_checkpoint > SECONDS_BETWEEN_CHECKPOINTS:
                save_checkpoint(checkpoint, trainer, trainer.optimizer.parts, **vars(counters))
                last_checkpoint = time.monotonic()
            if stopping:
                raise KeyboardInterrupt
            if not counters.finished:
                losses.append(trainer.update(frames, counters.updates, progress))
                counters.updates += 1
    counters.seconds = time.monotonic() - started
    return counters


def train_monitor(trainer: Trainer, frames: Frames, updates: int) -> Monitor:
    """Runs the adapter on more frames, many too hard for it, and learns which it fails.

    The frames are whole, as they are in use: a crop's mask and its errors are unlike its frame's.
    """
    mix = _harder_mix(trainer.mix)
    frozen, features, targets = Frozen(trainer.net), [], []
    size = frames.full.shape[1:3]
    pixels, cropped = math.prod(size), math.prod(cropping(size, trainer.recipe)[0])
    count = int(MONITOR_SHARE * updates * trainer.batch_size)
    count = min(count, MAX_FRAMES, MAX_PIXEL_RATIO * count * cropped // pixels)
    batches, per_pass = max(count // BATCH, 1), max(_PIXELS_PER_PASS // pixels, 1)
    recipe = dataclasses.replace(trainer.recipe, flips=False, crop=None)
    with progress("Training the monitor", batches) as bar:
        for number in range(batches):
            rng = derive_rng(trainer.seed, "monitor", number)
            generator = torch.Generator(trainer.device).manual_seed(int(rng.integers(2**63)))
            rows = torch.from_numpy(rng.integers(len(frames.full), size=BATCH))
            counts = dict(zip(mix, allocate([1] * len(mix), BATCH, rng), strict=True))
            batch = make_batch(frames.take(rows), counts, recipe, generator, trainer.stills)
            columns = batch.x, batch.clean, batch.mask, batch.task
            for x, clean, mask, task in zip(*(c.split(per_pass) for c in columns), strict=True):
                repair, bottleneck = frozen.explain(x, task)
                iou = None if frames.masks is None else mask_iou(repair.mask_logit > 0, mask > 0)
                features.append(evidence(x, repair, bottleneck))
                targets.append(goodness(iou, psnr(repair.restored, clean)))
            bar.advance()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(trainer.seed, "monitor"))
        monitor = Monitor(trainer.net.shape.widths[-1])
    monitor.learn(torch.cat(features).cpu(), torch.cat(targets).cpu())
    return monitor


def _harder_mix(mix: Sequence[MixEntry]) -> list[MixEntry]:
    """Each entry as it is, and with one and two more of the mix's operators at high severities."""
    modes = tuple(dict.fromkeys(entry.mode for entry in mix if entry.mode.severity))
    if not modes:
        return list(mix)
    harsh = Chain(modes, even_transitions(len(modes), 0), band=(0.3, 1.0))
    more = [entry._replace(then=entry.then + (harsh,) * n) for n in range(3) for entry in mix]
    return list(dict.fromkeys(more))
