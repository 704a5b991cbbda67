"""A fit of a generic restorer, on the same corrupted and clean pairs as an adapter's."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from allweather.adapter.models.aco_moe import Repair
from allweather.compute.devices import autocast, channels_last
from allweather.compute.optim import ConvOptimizer, warmup_decay
from allweather.core.seeds import derive_rng
from allweather.fitting.batches import MixEntry, allocate, cropping, make_batch
from allweather.fitting.data import Frames
from allweather.fitting.mending import with_variants
from allweather.fitting.recipe import Recipe, build_generic
from allweather.fitting.validation import column, contact_sheet, fixed_batches, psnr, psnr_metrics

log = logging.getLogger(__name__)

# The published share of a fit in which the rate rises.
WARMUP = {"promptir": 0.1, "adair": 0.1}
NAFNET_BETAS = 0.9, 0.9
VALIDATION_FRAMES = 8


def restorer_loss(model: str, image: Tensor, clean: Tensor, weight: Tensor) -> Tensor:
    """NAFNet's loss is −PSNR in dB, and that of the others L1, both on pixels in [0, 1]."""
    error = (image - clean) / 2
    if model == "nafnet":
        # Its authors' floor is 1e-8, with no clean frames. Those would hold it at the identity.
        return 10 * ((weight * error.square()).mean((1, 2, 3)) + 1e-4).log10().mean()
    return (weight * error.abs()).mean()


def cosine_decay(progress: float, warmup: float) -> float:
    """The factor on the learning rate: a linear rise, then half a cosine."""
    if progress < warmup:
        return progress / warmup
    return (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2


class GenericFit(nn.Module):
    """The `Fit` of a generic restorer. `stills` are backgrounds for training and for validation."""

    checks = (0.1, 0.5, 1.0)
    monitor_cost = 0.0

    def __init__(
        self,
        recipe: Recipe,
        mix: Sequence[MixEntry],
        frames: Frames,
        held_out: Frames,
        seed: int,
        device: torch.device,
        stills: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.seed = seed
        self.device = device
        self.batch_size = recipe.batch_size_on(device)
        self.net = channels_last(build_generic(recipe, seed), device)
        self.optimizer = ConvOptimizer(self.net, recipe.rate, recipe.weight_decay, recipe.muon)
        if recipe.model == "nafnet":
            self.optimizer.parts[0].param_groups[0]["betas"] = NAFNET_BETAS
        self._frames = frames
        self._mix, self._shares = with_variants(mix)
        self._stills = stills[0]
        self._held_out = fixed_batches(
            held_out, mix, recipe, seed, device, stills[1], VALIDATION_FRAMES
        )

    @property
    def trainer(self) -> "GenericFit":
        return self

    def update(self, step: int, progress: float) -> Tensor:
        recipe, frames = self.recipe, self._frames
        rng = derive_rng(self.seed, "batch", step)
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**63)))
        copies = cropping(frames.full.shape[1:3], recipe)[1]
        rows = torch.from_numpy(rng.integers(len(frames.full), size=-(-self.batch_size // copies)))
        counts = dict(zip(self._mix, allocate(self._shares, len(rows), rng), strict=True))
        batch = make_batch(frames.take(rows), counts, recipe, generator, self._stills)
        with autocast(self.device):
            restored = self.net(batch.x.contiguous(memory_format=torch.channels_last))
        loss = restorer_loss(recipe.model, restored, batch.clean, batch.weight)
        self.net.zero_grad()
        loss.backward()
        published = cosine_decay(progress, WARMUP.get(recipe.model, 0.0))
        self.optimizer.step(warmup_decay(progress) if recipe.anneal else published)
        return loss.detach()

    @torch.no_grad()
    def validate(self, updates: int, is_last: bool) -> tuple[dict[str, Any], np.ndarray]:
        before, after, columns = {}, {}, []
        for name, batch in self._held_out.items():
            with autocast(self.device):
                restored = self.net(batch.x).clamp(-1, 1)
            before[name] = psnr(batch.x, batch.clean).mean().item()
            after[name] = psnr(restored, batch.clean).mean().item()
            repair = Repair(restored, restored, batch.mask, batch.task)
            columns.append(column(name, batch, repair, has_masks=False))
        if is_last and (worse := [n for n in after if after[n] < min(before[n] - 0.1, 48)]):
            log.warning("This restorer has no gate, and makes these worse: %s.", ", ".join(worse))
        return psnr_metrics(before, after), contact_sheet(columns)

    def describe(self) -> dict[str, Any]:
        return {"model": self.recipe.model, "architecture": vars(self.net.shape), "masks": False}
