"""Other people's restorers: what they all need around them, and a user's callable."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.backends.base import Results, State, Traits
from allweather.core.errors import InputError
from allweather.core.imports import wrap_user_errors
from allweather.media.frames import Size, to_frames, to_tensor

# A U-Net halves the sides several times, and needs them to come out whole.
_MULTIPLES = (1, 8, 16, 32, 64, 128, 256)
_UNIT = 2  # the most that values meant for 0 to 1 reach, with their overshoot


class ForeignRestorer:
    """Pads frames to a size that a restorer takes, and checks what it returns.

    Subclasses give `traits` and `infer`.
    """

    traits: Traits

    def __init__(self, name: str) -> None:
        self._name = name
        self._padded_sizes: dict[Size, Size] = {}
        self._was_bright = False

    def infer(self, frames: np.ndarray) -> tuple[np.ndarray, int]:
        """Returns the repair of (B, H, W, 3) uint8 frames, and the value that should be white."""
        raise NotImplementedError

    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        given = to_frames(frames)
        result, white = self._infer_padded(given)
        if result.dtype != np.uint8:
            values = result.astype(np.result_type(result, np.float32))
            self._check_range(values, white, float(given.mean()) / 255)
            result = (values * (255 // white)).round().clip(0, 255).astype(np.uint8)
        return {"restored": to_tensor(result)}, state

    def _infer_padded(self, frames: np.ndarray) -> tuple[np.ndarray, int]:
        """Finds the least padding that works for a size, once. That is usually none."""
        size = height, width = frames.shape[1], frames.shape[2]
        if size in self._padded_sizes or self.traits.size:
            return self._infer_at(frames, self._padded_sizes.get(size, size))
        errors = []
        for padded in dict.fromkeys((height + -height % n, width + -width % n) for n in _MULTIPLES):
            try:
                result = self._infer_at(frames, padded)
            except InputError as error:
                errors.append(error)
            else:
                self._padded_sizes[size] = padded
                return result
        raise errors[0]

    def _infer_at(self, frames: np.ndarray, size: Size) -> tuple[np.ndarray, int]:
        _, height, width, _ = frames.shape
        margins = (0, 0), (0, size[0] - height), (0, size[1] - width), (0, 0)
        padded = np.pad(frames, margins, "reflect")
        with wrap_user_errors(f"The restorer {self._name}"):
            result, white = self.infer(padded)
        if result.shape != padded.shape or result.dtype.kind not in "uif":
            raise InputError(
                f"The restorer {self._name} must return frames of the shape that it is given, "
                f"{padded.shape[1:]}; got {result.shape[1:]} of {result.dtype}."
            )
        return result[:, :height, :width], white

    def _check_range(self, values: np.ndarray, white: int, brightness: float) -> None:
        """Refuses values on another scale, as the restorer may well expect its input on it too.

        `brightness` is the mean of that input, 0 to 1.
        """
        if not np.isfinite(values).all():
            raise InputError(f"The restorer {self._name} returned NaN or infinity.")
        low, high, mean = values.min() / white, values.max() / white, values.mean() / white
        self._was_bright |= bool(values.max() > _UNIT)
        is_black = white == 255 and not self._was_bright and values.any() and mean < brightness / 8
        is_white = high > _UNIT and mean > 100 * brightness
        # On a scale from −1 to 1 the mean is 2 · brightness − 1.
        is_nearer = abs(mean - (2 * brightness - 1)) < abs(mean - brightness) / 4
        is_centred = white == 1 and -1.05 < low < -0.25 and is_nearer
        if is_black or is_white or is_centred:
            raise InputError(
                f"The restorer {self._name} must return 0 to {white}, the range that it is given; "
                f"got {values.min():.3g} to {values.max():.3g}. Wrap it in a function that takes "
                "and returns 0 to 255."
            )


class CallableRestorer(ForeignRestorer):
    """Calls a function on each (H, W, 3) uint8 frame, or a PyTorch module on a batch.

    A module takes and returns (B, 3, H, W) floats in [0, 1], as restoration networks do.
    """

    traits = Traits()

    def __init__(self, target: Callable[..., Any], name: str) -> None:
        super().__init__(name)
        if isinstance(target, type):
            with wrap_user_errors(f"Creating the restorer {name}"):
                target = target()
        if not callable(target):
            raise InputError(f"{name} is not callable. Give a function from a frame to a frame.")
        self.target = target.eval() if isinstance(target, torch.nn.Module) else target

    @torch.no_grad()
    def infer(self, frames: np.ndarray) -> tuple[np.ndarray, int]:
        if not isinstance(self.target, torch.nn.Module):
            return np.stack([np.asarray(self.target(frame)) for frame in frames]), 255
        device = next((parameter.device for parameter in self.target.parameters()), None)
        repair = self.target(to_tensor(frames, device) / 255)
        return repair.float().movedim(1, -1).cpu().numpy(), 1
