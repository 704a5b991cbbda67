"""Augmentations of stacked frames. Each returns (B, 3·T, H, W) in [0, 1]."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions.generator import GeneratedClips
from allweather.media.frames import Size


def to_channels(frames: Tensor) -> Tensor:
    """Joins (B, T, H, W, 3) uint8 frames unchanged, in the channels-last format."""
    return torch.cat(frames.unbind(1), dim=-1).movedim(-1, 1) / 255


def random_shift(frames: Tensor, pad: int) -> Tensor:
    """Moves each (T, H, W, 3) uint8 stack by up to `pad` pixels an axis, repeating its border."""
    if not pad:
        return to_channels(frames)
    corners = torch.randint(-pad, pad + 1, (2, len(frames), 1), device=frames.device)
    return cut_windows(torch.cat(frames.unbind(1), dim=-1), corners, frames.shape[2:4])


def random_crop(frames: Tensor, margin: int) -> Tensor:
    """Cuts from each (T, H, W, 3) uint8 stack a window that is `margin` pixels smaller a side."""
    corners = torch.randint(margin, (2, len(frames), 1), device=frames.device)
    size = [side - margin for side in frames.shape[2:4]]
    return cut_windows(torch.cat(frames.unbind(1), dim=-1), corners, size)


def centre_crop(frames: Tensor, margin: int) -> Tensor:
    """The middle one of `random_crop`'s windows."""
    rows, columns = (slice(margin // 2, side - margin + margin // 2) for side in frames.shape[2:4])
    return to_channels(frames[:, :, rows, columns])


def cut_windows(x: Tensor, corners: Tensor, size: Sequence[int]) -> Tensor:
    """Cuts (B, H, W, C) uint8 images at (2, B, 1) top and left corners, repeating their border."""
    count, height, width, channels = x.shape
    rows = (torch.arange(size[0], device=x.device) + corners[0]).clamp(0, height - 1)
    rows = rows + height * torch.arange(count, device=x.device)[:, None]
    columns = (torch.arange(size[1], device=x.device) + corners[1]).clamp(0, width - 1)
    pixels = width * rows[:, :, None] + columns[:, None]
    x = x.view(-1, channels).index_select(0, pixels.flatten()).view(count, *size, channels)
    return x.movedim(-1, 1) / 255


def random_conv(x: Tensor) -> Tensor:
    """Passes each (3·T, H, W) stack through one 3×3 filter of N(0, 1) weights, then a sigmoid."""
    count, channels, height, width = x.shape
    filters = torch.randn(3 * count, 3, 3, 3, device=x.device)
    by_frame = x.reshape(count, channels // 3, 3, height, width).transpose(0, 1).flatten(1, 2)
    y = F.conv2d(F.pad(by_frame, (1, 1, 1, 1), mode="replicate"), filters, groups=count)
    return y.unflatten(1, (count, 3)).transpose(0, 1).flatten(1, 2).sigmoid().to(x.dtype)


def random_overlay(x: Tensor, pictures: Tensor) -> Tensor:
    """Mixes each (3·T, H, W) stack half and half with one of (N, H, W, 3) uint8 pictures."""
    return (x + random_pictures(x, pictures)) / 2


def random_pictures(x: Tensor, pictures: Tensor) -> Tensor:
    """Draws one of (N, H, W, 3) uint8 pictures for each stack, and repeats it for each frame."""
    chosen = pictures[torch.randint(len(pictures), (len(x),), device=x.device)]
    return chosen.repeat(1, 1, 1, x.shape[1] // 3).movedim(-1, 1) / 255


def overlay_pictures(count: int, size: Size) -> Tensor:
    """Returns (count, H, W, 3) uint8 stills of the generated training backgrounds."""
    clips = GeneratedClips("train")
    return torch.from_numpy(np.stack([clips.open(n, size)(0) for n in range(count)]))
