"""A fit of ACO-MoE: its updates, its validation, and then its monitor."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.models.frozen import Frozen
from allweather.adapter.models.monitor import Monitor, evidence, goodness
from allweather.core.progress import progress
from allweather.core.seeds import derive_rng
from allweather.fitting.batches import allocate, cropping, harder_mix, make_batch
from allweather.fitting.data import Frames
from allweather.fitting.loop import MAX_MONITOR_FRAMES, MONITOR_SHARE, learn_monitor
from allweather.fitting.trainer import Trainer
from allweather.fitting.validation import Validation, mask_iou, psnr

BATCH = 32
# The most pixels that the monitor sees, for each that as many training crops would have.
MAX_PIXEL_RATIO = 6
_PIXELS_PER_PASS = BATCH * 256 * 256


@dataclass
class MoeFit:
    """The `Fit` of ACO-MoE."""

    trainer: Trainer
    frames: Frames
    validation: Validation
    checks = tuple(eighths / 8 for eighths in range(9))

    @property
    def monitor_cost(self) -> float:
        size = self.frames.full.shape[1:3]
        return 0.6 if cropping(size, self.trainer.recipe)[0] == size else 2.0

    def update(self, step: int, progress: float) -> Tensor:
        return self.trainer.update(self.frames, step, progress)

    def validate(self, updates: int, is_last: bool) -> tuple[dict[str, Any], np.ndarray]:
        return self.validation(self.trainer.net)

    def train_monitor(self, updates: int) -> Monitor:
        return train_monitor(self.trainer, self.frames, updates)

    def describe(self) -> dict[str, Any]:
        net = self.trainer.net
        return {
            "architecture": vars(net.shape),
            "task_heads": net.mask_heads > 1,
            "specialist": net.specialist and vars(net.specialist.shape),
        }


def train_monitor(trainer: Trainer, frames: Frames, updates: int) -> Monitor:
    """Runs the adapter on more frames, many too hard for it, and learns which it fails.

    The frames are whole, as they are in use: a crop's mask and its errors are unlike its frame's.
    """
    mix = harder_mix(trainer.mix)
    frozen, features, targets = Frozen(trainer.net), [], []
    size = frames.full.shape[1:3]
    pixels, cropped = math.prod(size), math.prod(cropping(size, trainer.recipe)[0])
    count = int(MONITOR_SHARE * updates * trainer.batch_size)
    count = min(count, MAX_MONITOR_FRAMES, MAX_PIXEL_RATIO * count * cropped // pixels)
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
    return learn_monitor(trainer, features, targets)
