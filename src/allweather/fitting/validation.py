"""Scoring an adapter on held-out episodes, as it runs in use."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.adapter.models.aco_moe import AcoMoe, Repair, from_unit
from allweather.adapter.models.frozen import Frozen
from allweather.core.files import replacing
from allweather.core.seeds import derive_rng, derive_seed
from allweather.fitting.batches import Batch, MixEntry, make_batch
from allweather.fitting.data import Frames
from allweather.fitting.recipe import Recipe
from allweather.fitting.trainer import Trainer
from allweather.media.frames import to_frames
from allweather.media.panels import grid, panel

FRAMES_PER_ENTRY = 32
PANEL_COLUMNS = 8


def mask_iou(predicted: Tensor, true: Tensor) -> Tensor:
    """Returns the overlap, (B,), of (B, 1, H, W) bool masks. Two empty masks overlap fully."""
    both, either = (predicted & true).sum((1, 2, 3)), (predicted | true).sum((1, 2, 3))
    return torch.where(either > 0, both / either, 1.0)


def psnr(image: Tensor, true: Tensor) -> Tensor:
    """Returns the PSNR in dB, (B,), of (B, 3, H, W) images in [−1, 1], capped at 60."""
    return -10 * ((image - true) / 2).square().mean((1, 2, 3)).clamp(min=1e-6).log10()


def psnr_metrics(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, Any]:
    """A log row of PSNRs by entry. Their means leave clean frames out, whose input is exact."""
    metrics: dict[str, Any] = {}
    for key, scores in {"restored_psnr": after, "input_psnr": before}.items():
        corrupted = [score for name, score in scores.items() if name != "clean"]
        metrics |= {key: np.mean(corrupted or [*scores.values()]), f"{key}_by_mode": scores}
    return metrics


def fixed_batches(
    frames: Frames,
    mix: Sequence[MixEntry],
    recipe: Recipe,
    seed: int,
    device: torch.device,
    stills: Tensor | None,
    count: int = FRAMES_PER_ENTRY,
) -> dict[str, Batch]:
    """A batch for each entry, at its base severity."""
    plain = recipe.for_validation
    generator = torch.Generator(device).manual_seed(derive_seed(seed, "validation"))
    rng, batches = derive_rng(seed, "validation"), {}
    for entry in mix:
        rows = torch.from_numpy(rng.permutation(len(frames.full))[:count])
        batch = make_batch(frames.take(rows), {entry: len(rows)}, plain, generator, stills)
        batches[entry.name if frames.degraded is None else "stored"] = batch
    return batches


class Validation:
    """Scores ACO-MoE on fixed batches."""

    def __init__(self, frames: Frames, trainer: Trainer, stills: Tensor | None) -> None:
        self._batches = fixed_batches(
            frames, trainer.mix, trainer.recipe, trainer.seed, trainer.device, stills
        )
        self._has_masks = frames.masks is not None

    def __call__(self, net: AcoMoe) -> tuple[dict[str, Any], np.ndarray]:
        """Returns the scores of top-1 inference, and a picture with a column for each entry."""
        frozen = Frozen(net)
        by_entry: dict[str, dict[str, Any]] = defaultdict(dict)
        columns = []
        for name, batch in self._batches.items():
            repair = frozen(batch.x, batch.task)
            scores = {"restored_psnr": psnr(repair.restored, batch.clean)}
            scores["input_psnr"] = psnr(batch.x, batch.clean)
            if self._has_masks:
                scores["mask_iou"] = mask_iou(repair.mask_logit > 0, batch.mask > 0)
                scores["foreground_psnr"] = psnr(repair.foreground, batch.foreground)
            for key, score in scores.items():
                by_entry[key][name] = score.mean().item()
            chosen = F.one_hot(repair.routing.argmax(-1), len(net.experts))
            by_entry["experts"][name] = chosen.float().mean(0).tolist()
            columns.append(column(name, batch, repair, self._has_masks))
        metrics: dict[str, Any] = {key: np.mean(list(by_entry[key].values())) for key in scores}
        main = "mask_iou" if self._has_masks else "restored_psnr"
        metrics[f"{main}_by_mode"] = by_entry[main]
        metrics["experts_used"] = int(np.any(list(by_entry["experts"].values()), 0).sum())
        if len(net.experts) > 1:
            metrics["experts_by_mode"] = by_entry["experts"]
        return metrics, contact_sheet(columns)


def headline(metrics: Mapping[str, Any]) -> str:
    gain = f"PSNR {metrics['restored_psnr']:.1f} dB, from {metrics['input_psnr']:.1f}"
    return f"mask IoU {metrics['mask_iou']:.3f}, {gain}" if "mask_iou" in metrics else gain


def contact_sheet(columns: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Sets the panels of `column` side by side."""
    blocks = [columns[i : i + PANEL_COLUMNS] for i in range(0, len(columns), PANEL_COLUMNS)]
    return grid([row for block in blocks for row in zip(*block, strict=True)])


def write_routing(path: Path, shares: Mapping[str, Sequence[float]]) -> None:
    """Draws which expert serves which corruption, from each entry's share of frames by expert."""
    from matplotlib.figure import Figure

    table = np.array(list(shares.values()))
    figure = Figure((4 + 0.55 * table.shape[1], 1.2 + 0.32 * len(table)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(table, cmap="Blues", vmin=0, vmax=1.6, aspect="auto")
    for row, column in np.argwhere(table):
        axes.text(column, row, f"{table[row, column]:.0%}", ha="center", va="center", fontsize=9)
    axes.set_yticks(range(len(table)), list(shares), parse_math=False)
    axes.set(xticks=range(table.shape[1]), xlabel="Expert", title="Share of held-out frames")
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)


def column(name: str, batch: Batch, repair: Repair, has_masks: bool) -> list[np.ndarray]:
    """Returns panels of a batch's first frame: the input, the outputs and the truth."""
    shown = [(name, batch.x), ("restored", repair.restored)]
    if has_masks:
        shown.append(("mask", 2 * repair.mask_logit.sigmoid().expand_as(batch.x) - 1))
        shown += [("foreground", repair.foreground), ("true foreground", batch.foreground)]
    else:
        shown.append(("clean", batch.clean))
    return [panel(to_frames(from_unit(images[:1]))[0], caption) for caption, images in shown]
