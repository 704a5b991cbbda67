"""Teaching the monitor, once the adapter's own training is over."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from allweather.adapter.batches import allot, make_batch
from allweather.adapter.data import Frames
from allweather.adapter.frozen import Frozen
from allweather.adapter.lessons import Lesson
from allweather.adapter.monitor import Monitor, goodness
from allweather.adapter.trainer import Trainer
from allweather.adapter.validation import mask_iou, psnr
from allweather.core.progress import progress
from allweather.core.seeds import derive_rng, derive_seed
from allweather.corruptions.schedule import Chain, even_transitions

MAX_FRAMES = 8192
BATCH = 32


def teach_monitor(trainer: Trainer, frames: Frames, stills: Tensor | None, count: int) -> Monitor:
    """Runs the adapter on about `count` frames, many too hard for it, and learns which it fails."""
    lessons = _overdone(trainer.lessons)
    frozen, features, targets = Frozen(trainer.net), [], []
    batches = max(min(count, MAX_FRAMES) // BATCH, 1)
    recipe = dataclasses.replace(trainer.recipe, flips=False)
    with progress("Teaching the monitor", batches) as bar:
        for number in range(batches):
            rng = derive_rng(trainer.seed, "monitor", number)
            generator = torch.Generator(trainer.device).manual_seed(int(rng.integers(2**63)))
            rows = torch.from_numpy(rng.integers(len(frames.full), size=BATCH))
            counts = dict(zip(lessons, allot([1] * len(lessons), BATCH, rng), strict=True))
            batch = make_batch(frames.take(rows), counts, recipe, generator, stills)
            repair, seen = frozen.explain(batch.x, batch.task)
            overlap = mask_iou(repair.mask_logit > 0, batch.mask > 0)
            quality = psnr(repair.restored, batch.clean)
            features.append(seen)
            targets.append(goodness(None if frames.masks is None else overlap, quality))
            bar.advance()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(trainer.seed, "monitor"))
        monitor = Monitor(trainer.net.shape.widths[-1])
    monitor.learn(torch.cat(features).cpu(), torch.cat(targets).cpu())
    return monitor


def _overdone(lessons: Sequence[Lesson]) -> list[Lesson]:
    """Each lesson as it is, and with one and two more of their operators at high severities."""
    modes = tuple(dict.fromkeys(lesson.mode for lesson in lessons if lesson.mode.severity))
    if not modes:
        return list(lessons)
    harsh = Chain(modes, even_transitions(len(modes), 0), band=(0.3, 1.0))
    more = [one._replace(then=one.then + (harsh,) * n) for n in range(3) for one in lessons]
    return list(dict.fromkeys(more))
