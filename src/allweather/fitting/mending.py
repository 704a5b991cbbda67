"""A fit of the Mender: its updates on streams of each size, its validation, and its monitor."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from allweather.adapter.backends.base import Output
from allweather.adapter.models.aco_moe import repair_loss
from allweather.adapter.models.mender import Mended, Mender
from allweather.adapter.models.monitor import Monitor, goodness
from allweather.compute.devices import autocast, channels_last
from allweather.compute.optim import ConvOptimizer, warmup_decay
from allweather.core.progress import progress
from allweather.core.seeds import derive_rng
from allweather.corruptions.schedule import Mode
from allweather.corruptions.variants import VARIANTS
from allweather.fitting.batches import CLEAN, MixEntry, harder_mix
from allweather.fitting.data import Frames
from allweather.fitting.harm import MAX_FRAMES, SHUT, Trials, play
from allweather.fitting.loop import MAX_MONITOR_FRAMES, MONITOR_SHARE, learn_monitor
from allweather.fitting.losses import gate_error, pixel_error
from allweather.fitting.perceptual import PerceptualLoss
from allweather.fitting.recipe import Recipe
from allweather.fitting.streams import Step, Streams
from allweather.fitting.validation import mask_iou, psnr
from allweather.media.frames import resize_frames, resize_masks

log = logging.getLogger(__name__)

# A further loss, (B,), of a step of these streams and what the network made of it.
ExtraLoss = Callable[[Streams, Step, Mended], Tensor]

VARIANT_SHARE = 0.3  # beside that of its operator
GATE_WEIGHT = 0.2
# How much the paper's terms on the mask count beside the error of the pixels, by the output in use.
MASK_WEIGHTS = {"restored": 3.0, "foreground": 50.0, "masked": 50.0}
# A frame costs validation about half of what it costs training.
VALIDATION_SHARE = 0.1


class MenderFit(nn.Module):
    """The `Fit` of a Mender. Its `state_dict` resumes it.

    Args:
        frames: The training frames, by size.
        held_out: Those to validate on.
        output: What the adapter will mostly be asked for.
        stills: The backgrounds of video suites, for training and for validation.
        extra_losses: Added to its own, such as one through a policy.
    """

    checks = (0.1, 0.4, 0.7, 1.0)
    monitor_cost = 0.5

    def __init__(
        self,
        net: Mender,
        recipe: Recipe,
        mix: Sequence[MixEntry],
        frames: Sequence[Frames],
        held_out: Sequence[Frames],
        seed: int,
        device: torch.device,
        output: Output = "restored",
        stills: tuple[Tensor | None, Tensor | None] = (None, None),
        extra_losses: Sequence[ExtraLoss] = (),
    ) -> None:
        super().__init__()
        self.net = channels_last(net, device)
        self.recipe = recipe
        self.seed = seed
        self.device = device
        self.optimizer = ConvOptimizer(self.net, recipe.rate, recipe.weight_decay, recipe.muon)
        self._scored = mix
        self._mix, self._shares = with_variants(mix)
        self._held_out = held_out
        self._stills, self._held_stills = stills
        self._extra_losses = list(extra_losses)
        if recipe.feature_weight:
            self._extra_losses.append(PerceptualLoss(recipe.feature_weight))
        self._mask_weight = (
            MASK_WEIGHTS[output] * recipe.foreground_weight if net.shape.masks else 0
        )
        sizes = [one for group in frames for one in _with_smaller_copy(group, net.shape.side)]
        self._streams = [self._open(group.nearest(device), self._mix, recipe) for group in sizes]
        self.streams = nn.ModuleList(self._streams)
        self._chances = np.array([len(group.full) for group in sizes]) / sum(
            len(group.full) for group in sizes
        )
        self.batch_size = round(self._chances @ [one.batch_size for one in self._streams])

    @property
    def trainer(self) -> "MenderFit":
        return self

    def update(self, step: int, progress: float) -> Tensor:
        rng = derive_rng(self.seed, "batch", step)
        streams = self._streams[rng.choice(len(self._streams), p=self._chances)]
        taken = streams.step(self._shares, rng, self._stills)._replace(progress=progress)
        with autocast(self.device):
            mended = self.net.train()(taken.batch.x, taken.memory, gated=False)
        extra = [loss(streams, taken, mended) for loss in self._extra_losses]
        loss = sum(extra, self._losses(taken, mended)).mean()
        self.net.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.optimizer.step(warmup_decay(progress) if self.recipe.anneal else 1.0)
        streams.remember(taken.members, mended.memory)
        return loss.detach()

    def validate(self, updates: int, is_last: bool) -> tuple[dict[str, Any], np.ndarray]:
        """The last validation is the largest, and shuts the gate as far as is needed."""
        share = VALIDATION_SHARE * (0.7 if is_last else 0.15)
        plain = self.recipe.for_validation
        trials, rng = Trials(self.net.shape.masks), derive_rng(self.seed, "validation")
        for group in self._held_out:
            size = group.full.shape[1:3]
            budget = share * updates * self._batch_size(size, whole=True) / len(self._held_out)
            for entry in self._scored:
                name = entry.name if group.degraded is None else "stored"
                # Clean frames are where harm is likeliest, and rarest.
                frames = budget * (2 if entry == CLEAN else 1) / (len(self._scored) + 1)
                frames = min(frames, MAX_FRAMES)
                streams = self._open(group, [entry], plain, training=False)
                for taken, mended in play(self.net, streams, [1], frames, rng, self._held_stills):
                    trials.add(name, taken.batch, mended)
        lowered = trials.safe_lowering() if is_last else 0.0
        self.net.lower_gate(lowered)
        if lowered == SHUT:
            log.warning(
                "The fit was too short to help, so the adapter passes frames on unrepaired. Give "
                "it more minutes or steps."
            )
        return trials.metrics(lowered), trials.picture(lowered)

    def train_monitor(self, updates: int) -> Monitor:
        mix, rng = harder_mix(self._scored), derive_rng(self.seed, "monitor")
        count = min(MONITOR_SHARE * updates * self.batch_size, MAX_MONITOR_FRAMES)
        features, targets = [], []
        with progress("Training the monitor", count) as bar:
            for trained, chance in zip(self._streams, self._chances, strict=True):
                streams = self._open(trained.frames, mix, self.recipe)
                frames = count * chance * streams.batch_size / self.batch_size
                for taken, mended in play(
                    self.net, streams, [1] * len(mix), frames, rng, self._stills
                ):
                    masks = mended.repair.mask_logit > 0, taken.batch.mask > 0
                    iou = mask_iou(*masks) if self.net.shape.masks else None
                    features.append(mended.evidence)
                    targets.append(goodness(iou, psnr(mended.memory.restored, taken.batch.clean)))
                    bar.advance(streams.batch_size)
        return learn_monitor(self, features, targets)

    def describe(self) -> dict[str, Any]:
        return {"model": "mender", "architecture": vars(self.net.shape)}

    def _losses(self, taken: Step, mended: Mended) -> Tensor:
        x, clean, foreground, mask, weight, _ = taken.batch
        restored = mended.repair.restored
        losses = pixel_error(restored, clean, weight)
        losses = losses + GATE_WEIGHT * gate_error(mended.gate_logit, restored, x, clean, weight)
        if self._mask_weight:
            terms = 0, self._mask_weight, self._mask_weight
            losses = losses + repair_loss(mended.repair, clean, foreground, mask, terms=terms)
        return losses

    def _open(
        self, frames: Frames, mix: Sequence[MixEntry], recipe: Recipe, training: bool = True
    ) -> Streams:
        count = self._batch_size(frames.full.shape[1:3], whole=not training)
        return Streams(frames, mix, recipe, self.net.shape, count, self.device, training)

    def _batch_size(self, size: Sequence[int], whole: bool) -> int:
        """As many frames as cost what the recipe's batch does at the small size."""
        small = 3 * self.net.shape.side**2  # the U-Net's work, in pixels of the frame's own
        cost = (small + min(size) ** 2) * (max(size) / min(size) if whole else 1)
        return max(round(self.recipe.batch_size_on(self.device) * 4 / 3 * small / cost), 2)


def with_variants(mix: Sequence[MixEntry]) -> tuple[list[MixEntry], list[float]]:
    """Adds the kin of the mix's operators. Returns the entries and their shares of a batch."""
    shares = dict.fromkeys(mix, 1.0)
    for entry in mix:
        if (kin := VARIANTS.get(entry.mode.corruption)) and not (entry.scene or entry.then):
            shares[entry._replace(mode=Mode(kin, entry.mode.severity))] = VARIANT_SHARE
    totals = {entry.group: 0.0 for entry in shares}
    for entry, share in shares.items():
        totals[entry.group] += share
    balanced = {entry: share / totals[entry.group] for entry, share in shares.items()}
    # With a single operator, half of the batch would be clean.
    balanced[CLEAN] = min(balanced[CLEAN], 0.2) if len(balanced) > 1 else 1
    return list(balanced), list(balanced.values())


def _with_smaller_copy(frames: Frames, side: int) -> list[Frames]:
    """Large frames teach the U-Net no more than small ones, at many times the cost."""
    height, width = frames.full.shape[1:3]
    if (scale := 2 * side / min(height, width)) > 2 / 3 or frames.degraded is not None:
        return [frames]
    size = round(scale * height), round(scale * width)

    def shrink(column: Tensor) -> Tensor:
        if column.shape[1:3] != (height, width):
            return column
        resize = resize_masks if column.ndim == 3 else resize_frames
        return torch.cat(
            [torch.from_numpy(resize(part.numpy(), size)) for part in column.split(16)]
        )

    return [frames, frames.map(shrink)]
