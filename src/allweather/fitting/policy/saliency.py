"""The loss for any policy, even a black box: pixels count by how much its actions hang on them.

A search blurs each quarter of a frame in turn, goes on into a quarter that changed the actions, and
so closes in on what the policy looks at. A tiny network learns from the searches what such places
look like, and so tells them in any frame.
"""

import itertools
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.aco_moe import to_unit
from allweather.adapter.models.mender import Mended, resample
from allweather.fitting.losses import pixel_error
from allweather.fitting.policy.replay import Clip, Replay
from allweather.fitting.streams import Step, Streams
from allweather.media.frames import resize_frames, to_tensor

WEIGHT = 1.0
CLIP_STEPS = 3  # a policy may answer late to a frame
DEPTH = 4
SIDE = 80  # the short side at which the network looks
BLUR_CELLS = 6
BATCH = 4


class Search(NamedTuple):
    """What a search found in one frame.

    Attributes:
        frame: (1, 3, h, w) in [−1, 1], scaled down.
        levels: For each depth, the (row, column) of the cell that was quartered, among 2^depth a
            side, and (4,) shares: how much of the change in the actions each quarter made.
    """

    frame: Tensor
    levels: list[tuple[int, int, Tensor]]


class Saliency(nn.Module):
    """Maps small (B, 3, h, w) frames to (B, 1, h, w): the logarithm of each place's importance."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(6, 16, 3, padding=1, padding_mode="replicate"),
            nn.ReLU(),
            nn.Conv2d(16, 1, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        contrast = x - resample(resample(x, (BLUR_CELLS, BLUR_CELLS)), x.shape[-2:])
        inputs = torch.cat([x, 2 * contrast], 1).contiguous(memory_format=torch.channels_last)
        return self.layers(inputs)

    def learn(self, searches: list[Search], rng: np.random.Generator) -> None:
        """Makes each quarter's share of the importance its share of the change."""
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        for _ in range(40 + len(searches)):
            batch = [searches[number] for number in rng.integers(len(searches), size=BATCH)]
            optimizer.zero_grad()
            torch.stack([self._surprise(search) for search in batch]).mean().backward()
            optimizer.step()
        self.requires_grad_(False)

    def _surprise(self, search: Search) -> Tensor:
        logits, losses = self(search.frame)[0, 0], []
        for depth, (row, column, shares) in enumerate(search.levels):
            quarters = _quarters(logits.shape, depth, row, column)
            masses = torch.stack([logits[one].logsumexp((0, 1)) for one in quarters])
            losses.append(F.cross_entropy(masses, shares))
        return torch.stack(losses).sum()


class SaliencyLoss:
    """An `ExtraLoss`: the pixel error where the frame matters, or where its repair seems to."""

    def __init__(self, saliency: Saliency, sees_foreground: bool) -> None:
        self.saliency = saliency
        self._sees_foreground = sees_foreground

    def __call__(self, streams: Streams, step: Step, mended: Mended) -> Tensor:
        image, clean = mended.repair.restored, step.batch.clean
        if self._sees_foreground:
            image, clean = mended.repair.foreground, step.batch.foreground
        weight = self.weights(image.detach(), clean) * step.batch.weight
        return WEIGHT * pixel_error(image, clean, weight)

    def weights(self, image: Tensor, clean: Tensor) -> Tensor:
        """Returns (B, 1, H, W), whose mean in each frame is 1."""
        logits = torch.maximum(*(self.saliency(_shrink(one)) for one in (image, clean)))
        weight = F.max_pool2d((logits / 2).flatten(1).softmax(1).view_as(logits), 3, 1, 1)
        return resample(weight / weight.mean((2, 3), keepdim=True), clean.shape[-2:])


def search_frames(
    replay: Replay, count: int, deadline: float, rng: np.random.Generator
) -> list[Search]:
    """Searches `count` frames, or until the deadline. Returns those in which something mattered."""
    searches: list[Search] = []
    while count > 0 and time.monotonic() < deadline:
        clip = replay.clip(CLIP_STEPS, rng)
        actions = replay.actions(clip)
        if not np.allclose(actions, replay.actions(clip), atol=1e-4):
            return []
        for camera in range(len(clip.frames)):
            if levels := _search(replay, clip, camera, actions, rng):
                frame = _shrink(to_unit(to_tensor(clip.frames[camera][:1])))
                searches.append(Search(frame, levels))
            count -= 1
    return searches


def _search(
    replay: Replay, clip: Clip, camera: int, actions: np.ndarray, rng: np.random.Generator
) -> list[tuple[int, int, Tensor]]:
    frames = clip.frames[camera]
    size = frames.shape[1:3]
    blurred = resize_frames(resize_frames(frames[:1], (BLUR_CELLS, BLUR_CELLS)), size)[0]

    def change(quarter: tuple[slice, slice]) -> float:
        edited = frames.copy()
        edited[0][quarter] = blurred[quarter]
        return float(np.abs(replay.actions(clip.showing(camera, edited)) - actions).sum())

    levels, row, column = [], 0, 0
    for depth in range(DEPTH):
        changes = np.array([change(one) for one in _quarters(size, depth, row, column)])
        if not 0 < changes.sum() < np.inf:
            break
        shares = changes / changes.sum()
        levels.append((row, column, torch.tensor(shares, dtype=torch.float32)))
        down, across = divmod(int(rng.choice(4, p=shares)), 2)
        row, column = 2 * row + down, 2 * column + across
    return levels


def _quarters(
    size: tuple[int, ...], depth: int, row: int, column: int
) -> list[tuple[slice, slice]]:
    def halves(side: int, cell: int) -> list[slice]:
        edges = [side * (2 * cell + i) // 2 ** (depth + 1) for i in range(3)]
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    return list(itertools.product(halves(size[0], row), halves(size[1], column)))


def _shrink(x: Tensor) -> Tensor:
    height, width = x.shape[-2:]
    scale = SIDE / min(height, width)
    return resample(x, (round(scale * height), round(scale * width)))
