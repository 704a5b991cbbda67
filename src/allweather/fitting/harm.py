"""Scoring a Mender on held-out streams, and finding how far its gate must shut to do no harm."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.models.mender import Mended, Mender, opening
from allweather.compute.devices import autocast
from allweather.fitting.batches import Batch
from allweather.fitting.streams import Step, Streams
from allweather.fitting.validation import column, contact_sheet, mask_iou, psnr, psnr_metrics

SHUT = 1000.0
LOWERINGS = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of the gate's logit
# In dB: the least for clean frames, the most that a corruption may lose, and the least mean gain.
MIN_CLEAN, MAX_LOSS, MIN_GAIN = 48.0, 0.1, 0.1
# Other rooms need a margin: clean frames get this, where it costs the mean gain no more than that.
GOOD_CLEAN, MAX_COST = 56.0, 0.2
MAX_FRAMES = 96  # for each entry and size


def play(
    net: Mender,
    streams: Streams,
    shares: Sequence[float],
    frames: float,
    rng: np.random.Generator,
    stills: Tensor | None,
) -> Iterator[tuple[Step, Mended]]:
    """Yields at least one step, and more until so many frames have passed. Nothing is learnt."""
    for _ in range(max(round(frames / streams.batch_size), 1)):
        taken = streams.step(shares, rng, stills)
        with torch.no_grad(), autocast(taken.batch.x.device):
            mended = net.eval()(taken.batch.x, taken.memory, gated=False)
        streams.remember(taken.members, mended.memory)
        yield taken, mended


class Trials:
    """Held-out frames by entry of the mix, kept so that any opening of the gate can be scored.

    With e = x − clean and the correction c, a frame's error at the opening g is |e + g·c|².
    """

    def __init__(self, has_masks: bool) -> None:
        self._has_masks = has_masks
        self._terms: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._masks: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._shown: dict[str, tuple[Batch, Mended]] = {}

    def add(self, name: str, batch: Batch, mended: Mended) -> None:
        """Takes in a batch, and what the network made of it with its gate open."""
        e, c = (batch.x - batch.clean) / 2, (mended.repair.restored - batch.x) / 2
        terms = [product.mean((1, 2, 3)) for product in (e * e, 2 * e * c, c * c)]
        self._terms[name].append(torch.stack([mended.gate_logit, *terms]))
        if self._has_masks:
            iou = mask_iou(mended.repair.mask_logit > 0, batch.mask > 0)
            foreground = psnr(mended.repair.foreground, batch.foreground)
            self._masks[name].append(torch.stack([iou, foreground]))
        shown = self._shown.get(name)
        if not shown or shown[0].x.shape == batch.x.shape:  # all of the first size
            self._shown[name] = batch, mended

    def safe_lowering(self) -> float:
        """The lowering of the gate at which nothing is harmed, or `SHUT` if nothing gains."""
        before, chosen, first_gain = self._psnr(SHUT), SHUT, None
        for lowering in LOWERINGS:
            after = self._psnr(lowering)
            gains = [after[name] - before[name] for name in after if name != "clean"] or [math.inf]
            clean, gain = after.get("clean", math.inf), np.mean(gains)
            if clean < MIN_CLEAN or min(gains) < -MAX_LOSS:
                continue
            first_gain = gain if first_gain is None else first_gain
            if gain < max(MIN_GAIN, first_gain - MAX_COST):
                break
            chosen = lowering
            if clean >= GOOD_CLEAN:
                break
        return chosen

    def metrics(self, lowering: float) -> dict[str, Any]:
        """The log row at that lowering of the gate."""
        metrics = psnr_metrics(self._psnr(SHUT), self._psnr(lowering))
        if self._has_masks:
            means = {
                name: torch.cat(rows, 1).mean(1).tolist() for name, rows in self._masks.items()
            }
            metrics["mask_iou"], metrics["foreground_psnr"] = np.mean([*means.values()], 0)
            metrics["mask_iou_by_mode"] = {name: iou for name, (iou, _) in means.items()}
        return metrics | {"gate_lowered": lowering}

    def picture(self, lowering: float) -> np.ndarray:
        """A column for each entry, from the end of its streams."""
        columns = []
        for name, (batch, mended) in self._shown.items():
            gate = opening(mended.gate_logit - lowering).view(-1, 1, 1, 1)
            repair = mended.repair._replace(restored=batch.x.lerp(mended.repair.restored, gate))
            columns.append(column(name, batch, repair, self._has_masks))
        return contact_sheet(columns)

    def _psnr(self, lowering: float) -> dict[str, float]:
        """The mean over each entry's frames, which are capped at 60 dB.

        Clean frames pool their errors, or a few that are spoilt would hide among the exact ones.
        """
        scores = {}
        for name, rows in self._terms.items():
            logit, ee, ec, cc = torch.cat(rows, 1)
            gate = opening(logit - lowering)
            error = (ee + gate * ec + gate**2 * cc).clamp(min=1e-6)
            if name == "clean":
                error = error.mean()
            scores[name] = -10 * error.log10().mean().item()
        return scores
