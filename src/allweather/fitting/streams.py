"""Batches for a network with memory: streams of frames, each of which an update moves on by one.

A stream follows an episode under one entry of the mix, and now and then switches to another. It
carries the network's memory from update to update, so the network meets its own earlier repairs as
it will in use, at the cost of single frames. No gradient passes through that memory.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.mender import Memory, MenderShape
from allweather.corruptions.imaging import Draws
from allweather.fitting.batches import Batch, MixEntry, corrupt_run, stack_columns, task_numbers
from allweather.fitting.data import Frames
from allweather.fitting.recipe import Recipe
from allweather.media.frames import LUMA

STREAMS_PER_FRAME = 4  # of a batch, so that one update is unlike the last
LENGTHS = (1, 2, 3, 4, 6, 8, 12, 24)
STRIDES = (0, 1, 1, 1, 1, 1, 2)
SWITCH_CHANCE = 0.15
_HELD = 32


class HeldDraws(Draws):
    """Serves a table of uniform numbers, (B, K), a column after another."""

    def __init__(self, table: Tensor) -> None:
        self._table = table
        self._used = 0

    def uniform(self, *shape: int) -> Tensor:
        first, self._used = self._used, self._used + math.prod(shape)
        return self._table[:, first : self._used].reshape(-1, *shape)

    def normal(self, *shape: int) -> Tensor:
        return torch.special.ndtri(self.uniform(*shape).clamp(1e-4, 1 - 1e-4))


class Step(NamedTuple):
    """The next frame of some streams.

    Attributes:
        members: (B,): the streams' numbers.
        rows: (B,): where their frames lie in the data.
        progress: How far the fit has come, in [0, 1], for a loss that starts late.
    """

    batch: Batch
    memory: Memory
    members: Tensor
    rows: Tensor
    progress: float = 1.0


class Streams(nn.Module):
    """Streams over frames of one size. Its `state_dict` resumes them.

    Args:
        batch_size: How many move on at each update.
        training: Keeps spare streams, and cuts a square of the short side from each frame, in which
            weather has the same scale. Otherwise the same streams go on, with whole frames.
    """

    cursors: Tensor
    held: Tensor
    restored: Tensor
    small: Tensor

    def __init__(
        self,
        frames: Frames,
        mix: Sequence[MixEntry],
        recipe: Recipe,
        shape: MenderShape,
        batch_size: int,
        device: torch.device,
        training: bool = True,
    ) -> None:
        super().__init__()
        self.frames = frames
        self.batch_size = batch_size
        self._mix = mix
        self._recipe = recipe
        self._device = device
        self._lengths = LENGTHS if training else LENGTHS[-1:]
        height, width = frames.full.shape[1:3]
        self.size = (min(height, width),) * 2 if training else (height, width)
        count = batch_size * (STREAMS_PER_FRAME if training else 1)
        self._ahead = frames.ahead.cpu() if frames.ahead is not None else None
        # By stream: its row, its stride, the frames that it has left, and its entry.
        self.register_buffer("cursors", torch.zeros(count, 4, dtype=torch.long))
        # By stream: the numbers that fix its view, its scene and its weather.
        self.register_buffer("held", torch.zeros(count, 3, _HELD))
        self.register_buffer("restored", torch.zeros(count, 3, *self.size, device=device))
        small = torch.zeros(count, 8, *shape.small_size(*self.size), device=device)
        self.register_buffer("small", small)

    def step(
        self, shares: Sequence[float], rng: np.random.Generator, stills: Tensor | None = None
    ) -> Step:
        """Moves some streams on. New ones take each entry of the mix by its share."""
        chosen = rng.permutation(len(self.cursors))[: self.batch_size].tolist()
        for member in chosen:
            self._advance(member, np.array(shares), rng)
        members = torch.tensor(sorted(chosen, key=lambda member: int(self.cursors[member, 3])))
        rows, _, _, entries = self.cursors[members].T
        held = self.held[members].to(self._device)
        frames = self.frames.take(rows).map(lambda column: column.to(self._device))
        stacked = self._view(frames, members, HeldDraws(held[:, 0]))
        is_grey = (stacked[:, :1] == stacked[:, 1:3]).flatten(1).all(1)
        generator = torch.Generator(self._device).manual_seed(int(rng.integers(2**63)))
        parts = []
        for number, places in self._runs(entries.tolist()):
            run, table = stacked[places], held[places]
            draw, lasting = Draws([generator], len(run)), map(HeldDraws, table[:, 1:].unbind(1))
            entry, draws = self._mix[number], (next(lasting), next(lasting))
            parts.append(corrupt_run(entry, run, self._recipe, draw, rng, stills, draws))
        stacked = torch.cat(parts)
        stacked[:, :3] = _grey_where(is_grey, stacked[:, :3])
        memory = Memory(self.restored[members], self.small[members])
        return Step(Batch.of(stacked, task_numbers(frames)), memory, members, rows)

    def remember(self, members: Tensor, memory: Memory) -> None:
        """Keeps what the network made of a step, for those streams' next."""
        self.restored[members], self.small[members] = memory

    def uncut(self, members: Tensor, images: Tensor) -> Tensor:
        """Lays images of those streams back where they lie in the whole frames, among zeros."""
        if self._recipe.flips or self._recipe.augment:
            images = _mirror(images, HeldDraws(self.held[members, 0].to(self._device)))
        if self.size == self.frames.full.shape[1:3]:
            return images
        down, across = np.subtract(self.frames.full.shape[1:3], self.size).tolist()
        pads = [(x, across - x, y, down - y) for y, x in self._corners(members).tolist()]
        return torch.stack([F.pad(image, pad) for image, pad in zip(images, pads, strict=True)])

    def _runs(self, entries: list[int]) -> Iterator[tuple[int, slice]]:
        """Neighbours with one entry are corrupted together, unless each draws further operators."""
        for number in dict.fromkeys(entries):
            first, count = entries.index(number), entries.count(number)
            length = 1 if self._mix[number].then else count
            for start in range(first, first + count, length):
                yield number, slice(start, start + length)

    def _corners(self, members: Tensor) -> np.ndarray:
        spare = np.subtract(self.frames.full.shape[1:3], self.size)
        return (self.held[members, 0, -2:].numpy() * (spare + 1)).astype(int).clip(max=spare)

    def _advance(self, member: int, shares: np.ndarray, rng: np.random.Generator) -> None:
        row, stride, left, entry = self.cursors[member].tolist()
        if left:
            row, left = row + stride, left - 1
            if rng.random() < SWITCH_CHANCE:
                shares = shares * [other.scene == self._mix[entry].scene for other in self._mix]
                entry = rng.choice(len(shares), p=shares / shares.sum())
                self.held[member, 2] = torch.from_numpy(rng.random(_HELD))
        else:
            row = int(rng.integers(len(self.frames.full)))
            stride = rng.choice(STRIDES) if self._recipe.augment else 1
            ahead = 0 if self._ahead is None else int(self._ahead[row])
            left = min(rng.choice(self._lengths) - 1, ahead // max(stride, 1))
            entry = rng.choice(len(shares), p=shares / shares.sum())
            self.held[member] = torch.from_numpy(rng.random((3, _HELD)))
            self.restored[member], self.small[member] = 0, 0
        self.cursors[member] = torch.tensor([row, stride, left, entry])

    def _view(self, frames: Frames, members: Tensor, draw: Draws) -> Tensor:
        """Cuts, mirrors and tints each stream's frame as it did the last."""
        corners = self._corners(members)
        windows = [np.s_[y : y + self.size[0], x : x + self.size[1]] for y, x in corners]

        def cut(column: Tensor) -> Tensor:
            if column.ndim <= 2:
                return column
            return torch.stack([one[window] for one, window in zip(column, windows, strict=True)])

        stacked = stack_columns(frames if frames.full.shape[1:3] == self.size else frames.map(cut))
        if self._recipe.flips or self._recipe.augment:
            stacked = _mirror(stacked, draw)
        if self._recipe.augment and frames.degraded is None:
            stacked[:, :3] = _tint(stacked[:, :3], draw)
            stacked[:, 3:6] = stacked[:, :3] * (stacked[:, 6:7] > 0)
        return stacked


def _mirror(images: Tensor, draw: Draws) -> Tensor:
    return torch.where(draw.uniform(1, 1, 1) < 0.5, images.flip(-1), images)


def _tint(o: Tensor, draw: Draws) -> Tensor:
    """Gives half the frames other colours, and another tone curve, as another camera would."""
    is_grey = (o[:, :1] == o[:, 1:]).flatten(1).all(1) | (draw.uniform() < 0.05)
    order = draw.uniform(3).argsort(1)[..., None, None].expand_as(o)
    gain = torch.exp(0.08 * draw.normal(1, 1, 1) + 0.04 * draw.normal(3, 1, 1))
    tinted = 255 * gain * (o.gather(1, order) / 255) ** torch.exp(0.15 * draw.normal(1, 1, 1))
    o = torch.where(draw.uniform(1, 1, 1) < 0.5, tinted.round_().clamp_(max=255), o)
    return _grey_where(is_grey, o)


def _grey_where(is_grey: Tensor, o: Tensor) -> Tensor:
    """A grey camera's frames are grey after the corruption too."""
    if not is_grey.any():
        return o
    luma = torch.einsum("c,bchw->bhw", o.new_tensor(LUMA), o).round_()[:, None]
    return torch.where(is_grey[:, None, None, None], luma, o)
