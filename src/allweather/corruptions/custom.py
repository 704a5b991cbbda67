"""Users' operators: plain NumPy functions of one frame."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from allweather.core.errors import InputError
from allweather.core.files import short_hash
from allweather.core.imports import wrap_user_errors
from allweather.corruptions.draws import Draws
from allweather.media.frames import to_frames

UserFunction = Callable[[np.ndarray, float, np.random.Generator], ArrayLike]


@dataclass(frozen=True)
class UserFormula:
    """Gives a user's function the batched form of the built-in operators."""

    function: UserFunction
    name: str

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(
                f"The operator {self.name} must be a function of (frame, severity, rng); "
                f"got {self.function!r}."
            )

    def __call__(self, o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
        seeds = (2**24 * draw.uniform(4)).long().tolist()
        each = zip(to_frames(o), s.flatten().tolist(), seeds, strict=True)
        frames = [self._apply(frame, round(severity, 6), seed) for frame, severity, seed in each]
        return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).to(o.device)

    @functools.cached_property
    def hash(self) -> str:
        """Identifies the function by its source and by what it does to a test frame.

        The source alone would miss a change to a value that it captures, or to what it calls.
        """
        content = b""
        with contextlib.suppress(OSError, TypeError):
            content += inspect.getsource(getattr(self.function, "func", self.function)).encode()
        frame = np.random.default_rng(0).integers(256, size=(84, 84, 3), dtype=np.uint8)
        # A function may need another size, or draw from another generator and never repeat.
        with contextlib.suppress(InputError):
            once, again = (self._apply(frame.copy(), 0.7, [0]).round() for _ in range(2))
            if np.array_equal(once, again):
                content += once.tobytes()
        return short_hash(content)

    def _apply(self, frame: np.ndarray, severity: float, seed: list[int]) -> np.ndarray:
        if severity == 0:
            return frame.astype(np.float32)
        with wrap_user_errors(f"The operator {self.name}"):
            result = self.function(frame, severity, np.random.default_rng(seed))
            array = np.asarray(result, np.float32)
        if array.shape != frame.shape or not np.isfinite(array).all():
            got = "NaN or infinity" if array.shape == frame.shape else f"shape {array.shape}"
            raise InputError(
                f"The operator {self.name} must return a frame of shape {frame.shape} with values "
                f"from 0 to 255; got {'None' if result is None else got}."
            )
        return array


def check_new_name(name: str, reserved: Collection[str]) -> None:
    """Refuses the name of a built-in suite or operator, and one that a suite cannot spell."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise InputError(f"A name has only letters, digits, '_' and '-'; got {name!r}.")
    if name in reserved:
        raise InputError(
            f"{name} is built in, and published results rely on it. Choose another name."
        )
