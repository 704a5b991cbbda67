"""Following frames as they move through a stack."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from allweather.wrappers.layout import Layout

# A stack that skips frames reaches back this many times its own length.
_REACH = 8


@dataclass
class Slot:
    """One frame: its bytes as they came, and what it became, (H, W, C), once that is known."""

    content: bytes
    seen: np.ndarray | None = None


class StackMemory:
    """Recognises the frames of one camera's stack by their content, within one episode."""

    def __init__(self, layout: Layout) -> None:
        self._black = layout.value_range[0]
        self._slots: list[Slot] = []
        self._history: deque[Slot] = deque(maxlen=_REACH * layout.lengths[0])

    def match(self, parts: np.ndarray, is_first: bool) -> tuple[list[Slot], list[int]]:
        """Takes the next stack, (T, H, W, C), which may be the first of an episode.

        Returns:
            A slot for each frame, and the places of the new ones, whose `seen` the caller fills.
        """
        fresh = [Slot(part.tobytes()) for part in parts]
        if is_first or not self._slots:
            self._history.clear()
            blank = [not part.any() or (part == self._black).all() for part in parts]
            for slot, part, padding in zip(fresh, parts, blank, strict=True):
                if padding and not all(blank):
                    slot.seen = part.copy()
                    self._history.append(slot)
            slots = self._recall(fresh)
        else:
            slots = self._slide(fresh) or self._recall(fresh)
        new = [t for t, slot in enumerate(slots) if slot is fresh[t] and slot.seen is None]
        if not new:  # a still scene goes on in time
            slots[-1], new = fresh[-1], [len(slots) - 1]
            self._history.append(slots[-1])
        self._slots = slots
        return slots, new

    def _slide(self, fresh: list[Slot]) -> list[Slot] | None:
        """Finds the least shift at which the stack overlaps the last one."""
        for shift in range(1, len(fresh)):
            kept = self._slots[shift:]
            if all(old.content == new.content for old, new in zip(kept, fresh, strict=False)):
                self._history.extend(fresh[-shift:])
                return kept + fresh[-shift:]
        return None

    def _recall(self, fresh: list[Slot]) -> list[Slot]:
        """Looks each frame up among the recent ones, and among those before it in the stack."""
        slots = []
        for slot in fresh:
            known = (old for old in reversed(self._history) if old.content == slot.content)
            slots.append(next(known, slot))
            if slots[-1] is slot:
                self._history.append(slot)
        return slots
