"""Scoring an adapter on held-out episodes, as it runs in use."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.batches import Batch, make_batch
from allweather.adapter.data import Frames
from allweather.adapter.frozen import Frozen
from allweather.adapter.lessons import Lesson
from allweather.adapter.model import AcoMoe, Repair, from_unit
from allweather.adapter.recipe import Recipe
from allweather.core.frames import to_frames
from allweather.core.pictures import grid, panel
from allweather.core.seeds import derive_rng, derive_seed

FRAMES_PER_LESSON = 32
PANEL_COLUMNS = 8


def mask_iou(predicted: Tensor, true: Tensor) -> Tensor:
    """Returns the overlap, (B,), of (B, 1, H, W) bool masks. Two empty masks overlap fully."""
    both, either = (predicted & true).sum((1, 2, 3)), (predicted | true).sum((1, 2, 3))
    return torch.where(either > 0, both / either, 1.0)


def psnr(image: Tensor, true: Tensor) -> Tensor:
    """Returns the PSNR in dB, (B,), of (B, 3, H, W) images in [−1, 1], capped at 60."""
    return -10 * ((image - true) / 2).square().mean((1, 2, 3)).clamp(min=1e-6).log10()


class Validation:
    """Fixed batches of the full scene, one for each lesson at its base severity."""

    def __init__(
        self,
        frames: Frames,
        lessons: Sequence[Lesson],
        recipe: Recipe,
        seed: int,
        device: torch.device,
        stills: Tensor | None = None,
    ) -> None:
        plain = dataclasses.replace(recipe, flips=False, foreground_share=0, severity_spread=0)
        generator = torch.Generator(device).manual_seed(derive_seed(seed, "validation"))
        rng = derive_rng(seed, "validation")
        self._batches = {}
        for lesson in lessons:
            rows = torch.from_numpy(rng.permutation(len(frames.full))[:FRAMES_PER_LESSON])
            batch = make_batch(frames.take(rows), {lesson: len(rows)}, plain, generator, stills)
            self._batches[lesson.name] = batch

    def __call__(self, net: AcoMoe) -> tuple[dict[str, Any], np.ndarray]:
        """Returns the scores of top-1 inference, and a picture with a column for each lesson."""
        frozen = Frozen(net)
        scores, columns, choices = [], [], []
        for name, batch in self._batches.items():
            repair = frozen(batch.x)
            overlap = mask_iou(repair.mask_logit > 0, batch.mask > 0)
            restored = psnr(repair.restored, batch.clean)
            foreground = psnr(repair.foreground, batch.foreground)
            scores.append([score.mean().item() for score in (overlap, restored, foreground)])
            choices.append(repair.routing.argmax(-1))
            columns.append(_column(name, batch, repair))
        names = ("mask_iou", "restored_psnr", "foreground_psnr")
        metrics: dict[str, Any] = dict(zip(names, np.mean(scores, 0).tolist(), strict=True))
        metrics["mask_iou_by_mode"] = {n: s[0] for n, s in zip(self._batches, scores, strict=True)}
        metrics["experts_used"] = len(torch.cat(choices).unique())
        blocks = [columns[i : i + PANEL_COLUMNS] for i in range(0, len(columns), PANEL_COLUMNS)]
        return metrics, grid([row for block in blocks for row in zip(*block, strict=True)])


def _column(name: str, batch: Batch, repair: Repair) -> list[np.ndarray]:
    def first(images: Tensor) -> np.ndarray:
        return to_frames(from_unit(images[:1]))[0]

    return [
        panel(first(batch.x), name),
        panel(first(repair.restored), "restored"),
        panel(repair.mask_logit[0, 0].sigmoid().cpu().numpy(), "mask"),
        panel(first(repair.foreground), "foreground"),
        panel(first(batch.foreground), "true foreground"),
    ]
