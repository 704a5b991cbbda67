"""Augmentations of stacked frames. Each returns (B, 3·T, H, W) in [0, 1]."""

import torch
from torch import Tensor
from torch.nn import functional as F


def to_channels(frames: Tensor) -> Tensor:
    """Joins (B, T, H, W, 3) uint8 frames unchanged, in the channels-last format."""
    return torch.cat(frames.unbind(1), dim=-1).movedim(-1, 1) / 255


def random_shift(frames: Tensor, pad: int) -> Tensor:
    """Moves each (T, H, W, 3) uint8 stack by up to `pad` pixels an axis, repeating its border."""
    if not pad:
        return to_channels(frames)
    x = torch.cat(frames.unbind(1), dim=-1)
    count, height, width, channels = x.shape
    dy, dx = torch.randint(-pad, pad + 1, (2, count, 1), device=x.device)
    rows = (torch.arange(height, device=x.device) + dy).clamp(0, height - 1)
    rows = rows + height * torch.arange(count, device=x.device)[:, None]
    columns = (torch.arange(width, device=x.device) + dx).clamp(0, width - 1)
    pixels = width * rows[:, :, None] + columns[:, None]
    x = x.view(-1, channels).index_select(0, pixels.flatten()).view(x.shape)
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
    chosen = pictures[torch.randint(len(pictures), (len(x),), device=x.device)]
    return (x + chosen.repeat(1, 1, 1, x.shape[1] // 3).movedim(-1, 1) / 255) / 2
