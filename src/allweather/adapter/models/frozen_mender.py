"""A Mender as it runs on a CPU: the same maths, with less traffic over the whole frame."""

import copy
import functools
import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.fused import fold_batch_norms, fuse_convs
from allweather.adapter.models.mender import Detail, Mender, nearest, resampling_matrix
from allweather.compute.devices import channels_last


def freeze_for_cpu(net: Mender) -> Mender:
    """Returns a quick copy of a network, whose frames do not depend on the size of the batch."""
    net = copy.deepcopy(net).eval()
    fold_batch_norms(net)
    channels_last(net, torch.device("cpu")).requires_grad_(False)
    net.resample, net.unshuffle = sparse_resample, paired_unshuffle
    net.add_module("head", nn.Sequential(net.head))
    if net.detail:
        net.add_module("detail", _FrozenDetail(net.detail))
    fuse_convs(net)
    for module in list(net.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                module.add_module(name, _RowwiseLinear(child))
    return net


def paired_unshuffle(x: Tensor) -> Tensor:
    """`unshuffle` in one pass, which moves two neighbouring float32 values as one word."""
    pairs = x.float().contiguous().view(torch.int64)
    blocks = torch.empty(len(x), x.shape[2] // 2, x.shape[3] // 2, x.shape[1], 2, dtype=torch.int64)
    for row in range(2):
        blocks[..., row] = pairs[:, :, row::2].permute(0, 2, 3, 1)
    return blocks.flatten(3).view(torch.float32).permute(0, 3, 1, 2)


def sparse_resample(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """`resample` without the zeros of its matrices. Only the smaller image is transposed."""
    if x.shape[-2:] == size:
        return x
    if size[0] < x.shape[-2]:
        return _resample_rows(_resample_rows(x, size[0]).mT, size[1]).mT.contiguous()
    return _resample_rows(_resample_rows(x.mT, size[1]).mT, size[0])


def _resample_rows(x: Tensor, new: int) -> Tensor:
    """Each new row is a weighted sum of a few old ones, which is what an embedding bag computes."""
    batch, channels, old, width = x.shape
    rows, starts, weights = _bags(batch * channels, old, new)
    table = x.contiguous().view(-1, width)
    sums = F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)
    return sums.view(batch, channels, new, width)


@functools.lru_cache(256)
def _bags(planes: int, old: int, new: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the old rows of every new row in turn, where each one's start, and their weights."""
    matrix = resampling_matrix(torch.empty(0), old, new)
    is_used = matrix > 0
    rows = is_used.nonzero()[:, 1] + old * torch.arange(planes)[:, None]
    counts = is_used.sum(1).repeat(planes)
    return rows.flatten(), counts.cumsum(0) - counts, matrix[is_used].repeat(planes)


class _RowwiseLinear(nn.Module):
    """A linear layer that adds in one order, where a matrix product's depends on the batch."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return (x[:, None] * self.weight).sum(2).add_(self.bias)


class _FrozenDetail(nn.Module):
    """`Detail`, which changes layout a plane at a time: several times quicker, with so few."""

    def __init__(self, detail: Detail) -> None:
        super().__init__()
        self.first = nn.Sequential(detail.first, nn.SiLU())
        self.steer = nn.Sequential(detail.steer)
        self.second = detail.second
        self.last = nn.Sequential(detail.last)

    def forward(self, y: Tensor, change: Tensor, features: Tensor) -> Tensor:
        batch, _, height, width = y.shape
        pixels = y.new_empty(batch, height, width, 6)
        for channel, plane in enumerate([*y.unbind(1), *change.unbind(1)]):
            pixels[..., channel] = plane
        h = self.first(pixels.permute(0, 3, 1, 2))
        h = self.last(self.second(h.mul_(nearest(1 + self.steer(features), h.shape[-2:]))))
        shuffled = y.new_empty(batch, 3, 2 * h.shape[2], 2 * h.shape[3])
        for row, column in itertools.product(range(2), repeat=2):
            shuffled[..., row::2, column::2] = h[:, 2 * row + column :: 4]
        return shuffled[..., 1 : 1 + height, 1 : 1 + width]
