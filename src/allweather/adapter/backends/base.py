"""What does an `Adapter`'s work: our network, or someone else's restorer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from allweather.media.frames import Size

Output = Literal["foreground", "restored", "masked"]
Results = dict[str, Tensor]
# What a restorer remembers of earlier frames. Each tensor has the batch as its first axis.
State = tuple[Tensor, ...]


@dataclass(eq=False)
class Traits:
    """What is known of a restorer.

    Attributes:
        fixed_size: Whether it takes no other size than `size`.
        any_size: Whether it takes each frame whole, at the frame's own size.
        stride: Shifting a frame by a multiple of this many pixels shifts its repair alike.
        reach: How many pixels away a change can still alter a repaired pixel.
        device: Where it takes its frames. `Adapter` describes the other fields.
    """

    output: Output = "restored"
    size: Size | None = None
    fixed_size: bool = False
    any_size: bool = False
    tasks: tuple[str, ...] = ()
    scenes: tuple[str, ...] = ()
    hash: str | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    has_mask: bool = False
    has_monitor: bool = False
    stride: int = 1
    reach: int = 64
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


class Restorer(Protocol):
    """Repairs the next frame of each of a batch of streams. It can be pickled."""

    traits: Traits

    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        """Returns the named results, and the state for the next call.

        Args:
            frames: (B, 3, H, W) float32 whole numbers, 0 to 255. They are left unchanged.
            state: What the last call returned, or () if every stream starts here.
            is_first: (B,) bool: the streams whose state is to be dropped.
            names: As far as the traits allow: any `Output`, which is like `frames`; "mask",
                (B, 1, H, W) in [0, 1]; and "confidence", (B,).
        """


def join_states(states: Sequence[State]) -> State:
    """Joins the states of batches into that of one. A lone state is not copied."""
    return states[0] if len(states) == 1 else tuple(map(torch.cat, zip(*states, strict=True)))
