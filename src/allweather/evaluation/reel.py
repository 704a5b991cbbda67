"""Keeping the frames of an episode of any length in a fixed amount of memory."""

from collections import Counter
from typing import Any

import numpy as np

from allweather.media.panels import shrink
from allweather.rollout.runner import Columns

# By camera, its images as arrays, and its captions and the like.
Views = dict[str, dict[str, Any]]


class Reel:
    """The last views of every step, or of every second, fourth, ... one, and of the final step.

    Args:
        capacity: The most steps to keep, from 2 up.
        width: Wider images are shrunk to this.

    Attributes:
        steps: Those that are kept.
        calls: How often each step was added, which is over 1 under a frame skip.

    >>> reel = Reel(4)
    >>> for step in range(10):
    ...     reel.add(step, {"top": {"caption": str(step)}})
    >>> reel.close()["top"]["caption"].tolist()
    ['0', '4', '8', '9']
    """

    def __init__(self, capacity: int, width: int | None = None) -> None:
        self._capacity = capacity
        self._width = width
        self._stride = 1
        self._newest: tuple[int, Views] | None = None
        self._columns: Views = {}
        self.steps: list[int] = []
        self.calls: Counter[int] = Counter()

    def add(self, step: int, views: Views) -> None:
        self.calls[step] += 1
        if self._newest and self._newest[0] != step and self._newest[0] % self._stride == 0:
            self._keep(*self._newest)
            if len(self.steps) == self._capacity:
                self._halve()
        self._newest = step, views

    def close(self) -> dict[str, Columns]:
        """Keeps the final step, and returns each camera's columns."""
        if self._newest:
            self._keep(*self._newest)
        return {
            name: {key: np.asarray(column[: len(self.steps)]) for key, column in view.items()}
            for name, view in self._columns.items()
        }

    def _keep(self, step: int, views: Views) -> None:
        for name, view in views.items():
            columns = self._columns.setdefault(name, {})
            for key, value in view.items():
                if np.ndim(value) and self._width:
                    value = shrink(value, self._width)
                if key not in columns:
                    columns[key] = self._blank(value)
                columns[key][len(self.steps)] = value
        self.steps.append(step)

    def _blank(self, value: Any) -> Any:
        """Images get one block. Kept singly, they fragment the heap to many times their size."""
        if np.ndim(value):
            return np.empty((self._capacity, *value.shape), value.dtype)
        return [None] * self._capacity

    def _halve(self) -> None:
        self._stride *= 2
        self.steps = self.steps[::2]
        for view in self._columns.values():
            for column in view.values():
                column[: len(self.steps)] = column[::2]
