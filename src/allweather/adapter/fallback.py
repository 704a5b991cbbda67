"""What a policy is given in place of a repair of low confidence."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.core.bounds import Count, Share, check_fields
from allweather.core.errors import InputError

FallbackMode = Literal["hold", "pass"]
CONFIDENT = 0.5
FRAMES_PER_HOLD = 10


@dataclass(frozen=True)
class Fallback:
    """The rule. `Adapt` describes the fields."""

    fallback: FallbackMode | None = None
    threshold: Share | None = None
    max_hold: Count = 5

    def __post_init__(self) -> None:
        check_fields(self)

    def check_adapter(self, adapter: Adapter | None) -> None:
        """Refuses a fallback that has no confidence to go by."""
        if self.fallback and not adapter:
            raise InputError("A fallback needs an adapter. Name one, or leave `fallback` out.")
        if self.fallback and adapter and not adapter.has_monitor:
            raise InputError(
                f"The adapter {adapter.name} gives no confidence, so there is nothing to fall "
                "back on. Leave `fallback` out, or fit an adapter with its monitor."
            )


class Selector:
    """Applies a rule to the frames of one camera's episode.

    A confidence that hovers about a fixed threshold would make the picture stutter: each good
    frame would start another run of held ones. So unless the rule names a threshold, frames are bad
    only from when the confidence halves until it is `CONFIDENT` again, and each held frame is paid
    for by `FRAMES_PER_HOLD` confident ones.
    """

    def __init__(self, rule: Fallback) -> None:
        self._rule = rule
        self._last_good: np.ndarray | None = None
        self._num_held = 0
        self._threshold = CONFIDENT / 2
        self._debt = 0  # in confident frames

    def select(
        self, frame: np.ndarray, restored: np.ndarray, confidence: float
    ) -> tuple[np.ndarray, bool]:
        """Returns the frame to give the policy, and whether it is a fallback."""
        if self._is_good(confidence):
            self._last_good, self._num_held = restored.copy(), 0
            return restored, False
        if self._rule.fallback == "pass":
            return frame, True
        if self._last_good is not None and self._may_hold():
            self._num_held += 1
            self._debt += FRAMES_PER_HOLD
            return self._last_good, True
        self._last_good = None
        return restored, False

    def _is_good(self, confidence: float) -> bool:
        if self._rule.threshold is not None:
            return confidence >= self._rule.threshold
        if confidence < self._threshold:
            self._threshold = CONFIDENT
            return False
        if confidence >= CONFIDENT:
            self._threshold = confidence / 2
            self._debt = max(self._debt - 1, 0)
        return True

    def _may_hold(self) -> bool:
        if self._num_held >= self._rule.max_hold:
            return False
        credit = 2 * self._rule.max_hold * FRAMES_PER_HOLD  # for two full runs
        return self._rule.threshold is not None or self._debt + FRAMES_PER_HOLD <= credit
