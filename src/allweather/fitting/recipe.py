"""The adapter's presets: a shape, and how to train it."""

import bisect
import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal, get_args

import torch

from allweather.adapter.models.aco_moe import AcoMoe, Architecture
from allweather.core.errors import InputError, check_choice, check_int, check_range

Ablation = Literal["none", "single-expert", "mask-only", "rgb-only"]


@dataclass(frozen=True)
class Recipe(Architecture):
    """The shape of an adapter and its training.

    Attributes:
        steps: The budget in updates, unless one in minutes is given.
        batch_size: Frames in an update. None means 16 on a CPU and 256 on a GPU.
        rate: The peak learning rate.
        weight_decay: The decoupled weight decay.
        anneal: Warms the rate up, then lowers it linearly to 0.
        muon: Trains the hidden convolutions with Muon instead of AdamW.
        flips: Mirrors half the frames, with their targets.
        foreground_share: The share of inputs that show the foreground scene, not the full one.
        favour_hard: Draws a suite's corruptions in proportion to their recent loss, not evenly.
        severity_spread: Severities are drawn within this fraction of each operator's base.
        fixed_pixels: Keeps the operators' lengths and counts as at 84 px, whatever the size.
        crop: Frames with over twice the pixels of a square of this side are corrupted whole and
            then cropped to it. None keeps them whole.
        foreground_weight: How much the losses on the mask and on the foreground count, beside that
            on the restored frame. Raise it where the foreground is small.
        init: A trained adapter to go on from, such as dmc. Its shape replaces the preset's.
        task_heads: Gives each task its own last layer for the mask.
        specialist: A trained adapter with one expert, whose repair becomes the first expert's and
            stays frozen.
        monitor: Ends by teaching the monitor, which gives each frame a confidence.
        ablation: The paper's: single-expert is one widened to the parameters of all; mask-only
            drops the loss on the restored frame, and rgb-only the loss on the mask.
    """

    steps: int = 15_000
    batch_size: int | None = 1024
    rate: float = 1e-4
    weight_decay: float = 1e-4
    anneal: bool = False
    muon: bool = False
    flips: bool = True
    foreground_share: float = 0.15
    favour_hard: bool = False
    severity_spread: float = 0.1
    fixed_pixels: bool = True
    crop: int | None = None
    task_heads: bool = False
    specialist: str | None = None
    monitor: bool = True
    ablation: Ablation = "none"
    foreground_weight: float = 1.0
    init: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("The number of widths", len(self.widths), 2, 8)
        for width in self.widths:
            check_int("Each of widths", width, 1, 1024)
        check_int("experts", self.experts, 1, 64)
        check_int("unshuffle", self.unshuffle, 1, 8)
        check_int("decoder_convs", self.decoder_convs, 1, 8)
        check_range("decoder_gain", self.decoder_gain, 0.1, 16)
        check_choice("ablation", self.ablation, get_args(Ablation))
        if self.crop is not None:
            check_int("crop", self.crop, 16)
        for name in ("specialist", "init"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        if self.init and (self.specialist or self.task_heads or self.ablation == "single-expert"):
            raise InputError(
                "init fixes the shape, so it cannot go with a specialist, task heads or the "
                "single-expert ablation. Drop one of them."
            )
        if self.ablation == "single-expert" and self.experts == 1:
            raise InputError("There is one expert already. Use the preset paper, or set experts.")
        check_range("foreground_weight", self.foreground_weight, 0.01, 100)
        check_int("steps", self.steps, 1)
        if self.batch_size is not None:
            check_int("batch_size", self.batch_size, 2)
        for name in ("rate", "weight_decay", "foreground_share", "severity_spread"):
            check_range(name, getattr(self, name), 0, 1)

    def check_without_masks(self) -> None:
        """Refuses the settings that mean nothing for frames with no masks."""
        if self.ablation.endswith("only") or self.foreground_weight != 1:
            raise InputError(
                "Ablations of the loss, and foreground_weight, need masks, and these frames have "
                "none. Give masks, or drop the setting."
            )

    @property
    def architecture(self) -> Architecture:
        """The fields that shape the network."""
        names = [field.name for field in dataclasses.fields(Architecture)]
        shape = Architecture(**{name: getattr(self, name) for name in names})
        return _single_expert(shape) if self.ablation == "single-expert" else shape


@functools.cache
def _single_expert(shape: Architecture) -> Architecture:
    """Returns one expert, widened until the network has about the parameters of `shape`."""

    def parameters(shape: Architecture) -> int:
        with torch.device("meta"):
            return sum(p.numel() for p in AcoMoe(shape).parameters())

    def widened(hundredths: int) -> Architecture:
        return dataclasses.replace(shape, experts=1, decoder_gain=hundredths / 100)

    gains = range(6400)
    return widened(bisect.bisect(gains, parameters(shape), key=lambda g: parameters(widened(g))))


PRESETS = {
    "compact": Recipe(
        widths=(24, 32, 48, 64),
        experts=1,
        unshuffle=2,
        shared_trunk=True,
        decoder_convs=1,
        steps=5000,
        batch_size=None,
        rate=2e-2,
        weight_decay=0.02,
        anneal=True,
        muon=True,
        flips=False,
        favour_hard=True,
        severity_spread=0.3,
        fixed_pixels=False,
        crop=96,
    ),
    "paper": Recipe(),
}
