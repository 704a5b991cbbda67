"""Other people's restorers: a Python callable, or an ONNX file."""

import logging
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.backends.base import Results, State, Traits
from allweather.adapter.backends.onnx import Session
from allweather.core.errors import InputError
from allweather.core.files import file_hash
from allweather.core.imports import wrap_user_errors
from allweather.media.frames import to_frames, to_tensor

log = logging.getLogger(__name__)

_DARK = 32  # a restorer may rightly make a frame black if none of it is brighter than this
_DTYPES = {"tensor(uint8)": "uint8", "tensor(float)": "float32", "tensor(float16)": "float16"}


class CallableRestorer:
    """Calls a function on each (H, W, 3) uint8 frame, or a PyTorch module on a batch.

    A module takes and returns (B, 3, H, W) floats in [0, 1], as restoration networks do.
    """

    traits = Traits()

    def __init__(self, target: Callable[..., Any], name: str) -> None:
        if isinstance(target, type):
            with wrap_user_errors(f"Creating the restorer {name}"):
                target = target()
        if not callable(target):
            raise InputError(f"{name} is not callable. Give a function from a frame to a frame.")
        self._target = target.eval() if isinstance(target, torch.nn.Module) else target
        self._name, self._told_of_range = name, False

    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        given = to_frames(frames)
        with wrap_user_errors(f"The restorer {self._name}"), torch.no_grad():
            if isinstance(self._target, torch.nn.Module):
                device = next((p.device for p in self._target.parameters()), None)
                y = self._target(frames.to(device) / 255)
                result = 255 * y.float().movedim(1, -1).cpu().numpy()
            else:
                result = np.stack([np.asarray(self._target(frame)) for frame in given])
        restored = _checked(result, given, self._name)
        unscaled = result.dtype.kind == "f" and 0 < result.max() <= 1 and frames.max() > _DARK
        if unscaled and not self._told_of_range:
            self._told_of_range = True
            log.warning(
                "The restorer %s turns frames black: its values are at most 1 of 255. A function "
                "must return 0 to 255, and a PyTorch module 0 to 1.",
                self._name,
            )
        return {"restored": to_tensor(restored)}, state


class OnnxRestorer:
    """Runs an ONNX file whose one input is RGB images, and whose first output is their repair.

    They are uint8, or floats in [0, 1], with the channels first or last. A fixed batch size is
    kept to.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        inputs = session.graph.get_inputs()
        shape = [side if isinstance(side, int) else None for side in inputs[0].shape]
        is_image = len(shape) == 4 and 3 in (shape[1], shape[3]) and inputs[0].type in _DTYPES
        if len(inputs) > 1 or not is_image:
            found = "; ".join(f"{one.name} {one.type} {one.shape}" for one in inputs)
            raise InputError(
                f"{session.path} is not a restorer. It needs one input, uint8 or float, of shape "
                f"(B, 3, H, W) or (B, H, W, 3); it has {found}."
            )
        self._input, self._dtype, self._batch = inputs[0].name, _DTYPES[inputs[0].type], shape[0]
        self._channels_first = shape[1] == 3
        height, width = shape[2:] if self._channels_first else shape[1:3]
        size = (height, width) if height and width else None
        self.traits = Traits(size=size, fixed_size=True, hash=file_hash(session.path))

    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        given, batch = to_frames(frames), self._batch or 1
        padded = np.concatenate([given, given[:1].repeat(-len(given) % batch, 0)])
        parts = [self._infer(part) for part in np.split(padded, len(padded) // batch)]
        result = _checked(np.concatenate(parts)[: len(frames)], given, str(self._session.path))
        return {"restored": to_tensor(result)}, state

    def _infer(self, frames: np.ndarray) -> np.ndarray:
        x = frames if self._dtype == "uint8" else (frames / 255).astype(self._dtype)
        x = np.ascontiguousarray(np.moveaxis(x, -1, 1)) if self._channels_first else x
        with wrap_user_errors(f"The restorer {self._session.path}"):
            y = self._session.graph.run(None, {self._input: x})[0]
            y = np.moveaxis(y, 1, -1) if y.shape[1] == 3 else y
        return y if y.dtype == np.uint8 else 255 * y.astype(np.float32)


def _checked(result: np.ndarray, frames: np.ndarray, name: str) -> np.ndarray:
    if result.shape != frames.shape or result.dtype.kind not in "uif":
        raise InputError(
            f"The restorer {name} must return frames of the shape that it is given, "
            f"{frames.shape[1:]}; got {result.shape[1:]} of {result.dtype}."
        )
    if not np.isfinite(result).all():
        raise InputError(f"The restorer {name} returned NaN or infinity.")
    return result if result.dtype == np.uint8 else result.round().clip(0, 255).astype(np.uint8)
