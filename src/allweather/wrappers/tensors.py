"""Cameras whose arrays are PyTorch tensors. They are changed on the host, and sent back."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from allweather.wrappers.cameras import Camera


def to_host(cameras: Sequence[Camera], obs: Any) -> Any:
    """Returns an observation, or a batch, with NumPy arrays for its cameras' tensors."""
    for entry, tensor in _tensors(cameras, obs):
        obs = entry.put(as_numpy(tensor), obs)
    return obs


def like_before(cameras: Sequence[Camera], obs: Any, before: Any) -> Any:
    """Undoes `to_host(cameras, before)` on the changed observation."""
    for entry, tensor in _tensors(cameras, before):
        obs = entry.put(tensor.new_tensor(entry.get(obs)), obs)  # type: ignore[arg-type]
    return obs


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _tensors(cameras: Sequence[Camera], obs: Any) -> Iterator[tuple[Camera, torch.Tensor]]:
    """Yields each entry once, though it may hold several views."""
    for camera in {camera.entry: camera for camera in cameras}.values():
        keys = camera.entry_keys
        entry = camera if keys == camera.keys else dataclasses.replace(camera, keys=keys)
        try:
            value = entry.get(obs)
        except (LookupError, TypeError):  # the check of frames names it
            continue
        if isinstance(value, torch.Tensor):
            yield entry, value
