"""What does an `Adapter`'s work: our network, or someone else's restorer."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from allweather.media.frames import Size

Output = Literal["foreground", "restored", "masked"]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Traits:
    """What is known of an engine. `Adapter` describes each field."""

    output: Output = "restored"
    size: Size | None = None
    tasks: tuple[str, ...] = ()
    scenes: tuple[str, ...] = ()
    hash: str | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    has_mask: bool = False
    has_monitor: bool = False
    stride: int = 1
    reach: int = 64


class Engine(Protocol):
    """Repairs batches of frames. It can be pickled."""

    traits: Traits

    def run(self, frames: np.ndarray, names: Collection[str], native: bool) -> Arrays:
        """Returns the named results for (B, H, W, 3) uint8 frames.

        Args:
            frames: They are left unchanged.
            names: Outputs, and "mask" and "confidence", as far as the traits allow them.
            native: Whether to work at the frames' own size, if it can.
        """
