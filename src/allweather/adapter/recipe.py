"""The adapter's presets: a shape, and how to train it."""

import dataclasses
from dataclasses import dataclass

from allweather.adapter.model import Architecture
from allweather.core.errors import check_int, check_range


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))
        check_int("The number of widths", len(self.widths), 2, 8)
        for width in self.widths:
            check_int("Each of widths", width, 1, 1024)
        check_int("experts", self.experts, 1, 64)
        check_int("unshuffle", self.unshuffle, 1, 8)
        check_int("decoder_convs", self.decoder_convs, 1, 8)
        check_int("steps", self.steps, 1)
        if self.batch_size is not None:
            check_int("batch_size", self.batch_size, 2)
        for name in ("rate", "weight_decay", "foreground_share", "severity_spread"):
            check_range(name, getattr(self, name), 0, 1)

    @property
    def architecture(self) -> Architecture:
        """The fields that shape the network."""
        names = [field.name for field in dataclasses.fields(Architecture)]
        return Architecture(**{name: getattr(self, name) for name in names})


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
    ),
    "paper": Recipe(),
}
