"""The colour and video suites on stored frames, which cannot be rendered again.

Stored frames tell the foreground from the rest, but not the floor from the sky. So a horizon is
drawn at random for each frame, and an adapter that copes with any horizon copes with the true one.
Images are (B, 3, H, W) floats, 0 to 255, and masks are (B, 1, H, W) of 0 and 1.
"""

import numpy as np
import torch
from torch import Tensor

from allweather.core.progress import progress
from allweather.corruptions.backgrounds import Clips
from allweather.corruptions.imaging import Draws, colour
from allweather.corruptions.suites import STOCK_PALETTE, Colours, Video
from allweather.media.frames import Size, channels_first

STILLS_PER_CLIP = 3
VALIDATION_CLIPS = 16
MAX_BYTES = 2**28


def split_stills(clips: Clips, count: int, size: Size) -> tuple[Tensor, Tensor]:
    """Returns stills of up to `count` clips to train on, and of other clips to validate on."""
    numbers = range(count + VALIDATION_CLIPS)
    distinct = len({clips.name(number) for number in numbers})  # a folder's clips repeat
    held = VALIDATION_CLIPS if distinct == len(numbers) else min(distinct // 4, VALIDATION_CLIPS)
    train = _stills(clips, numbers[: distinct - held], size)
    return train, _stills(clips, numbers[distinct - held : distinct], size) if held else train


def _stills(clips: Clips, numbers: range, size: Size) -> Tensor:
    """Returns a few frames of each numbered clip, (N, H, W, 3) uint8, in at most 256 MiB."""
    numbers = numbers[: max(MAX_BYTES // (STILLS_PER_CLIP * 3 * size[0] * size[1]), 1)]
    rng, stills = np.random.default_rng(numbers[0]), []
    with progress("Preparing backgrounds", len(numbers)) as bar:
        for number in numbers:
            clip = clips.open(number, size)
            stills += [clip(step) for step in rng.integers(1000, size=STILLS_PER_CLIP).tolist()]
            bar.advance()
    return torch.from_numpy(np.stack(stills))


def swap_background(o: Tensor, mask: Tensor, video: Video, stills: Tensor, draw: Draws) -> Tensor:
    """Puts a random still, mirrored and tinted at random, behind the foreground."""
    picture = channels_first(
        stills[(len(stills) * draw.uniform()).long().clamp(max=len(stills) - 1)]
    )
    for axis in (-2, -1):
        picture = torch.where(draw.uniform(1, 1, 1) < 0.5, picture.flip(axis), picture)
    picture = picture * torch.exp(0.2 * draw.normal(1, 1, 1) + 0.1 * draw.normal(3, 1, 1))
    if video.grey:
        picture = picture.mean(1, keepdim=True)
    if video.floor != "never":
        mask = torch.maximum(mask, _floor(o, draw))
    return torch.where(mask > 0, o, picture.round().clamp(max=255))


def recolour(o: Tensor, mask: Tensor, colours: Colours, draw: Draws) -> Tensor:
    """Rescales the agent's and the sky's colours and shifts the floor's, as repainting does."""
    stock = [colour(o, *rgb) for rgb in STOCK_PALETTE]
    agent, floor, sky = ((c + colours.spread * draw.normal(3, 1, 1)).clamp(0, 1) for c in stock)
    lighting = 255 * (0.6 + draw.uniform(1, 1, 1))
    behind = torch.lerp(o * sky / stock[2], o + lighting * (floor - stock[1]), _floor(o, draw))
    # The agent is tan. Its blue apparatus keeps its colour.
    front = torch.where(o[:, :1] > o[:, 2:], o * agent / stock[0], o)
    return torch.lerp(behind, front, mask).round().clamp(0, 255)


def _floor(o: Tensor, draw: Draws) -> Tensor:
    """Returns (B, 1, H, 1): 1 below a random horizon, which may lie under the frame."""
    rows = torch.arange(o.shape[-2], device=o.device)[:, None] / o.shape[-2]
    return (rows > 0.3 + 0.8 * draw.uniform(1, 1, 1)).float()
