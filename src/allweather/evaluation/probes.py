"""Linear probes: how much of a target can be read from frozen features.

Features and targets are lists with an array for each episode. Of every ten episodes, three are
held out for the score. One in five of the others chooses the penalty.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

MIN_EPISODES = 8
COMPONENTS = 8

Episodes = Sequence[np.ndarray]


def split(episodes: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Returns the episodes that a probe is fitted on, and those that it is scored on."""
    count = len(episodes) - round(0.3 * len(episodes))
    return episodes[:count], episodes[count:]


def r_squared(predicted: Tensor, truth: Tensor) -> float:
    """Returns the mean R² of the (N, D) targets that vary."""
    variance = truth.var(0, correction=0)
    error = (predicted - truth).square().mean(0)
    varies = variance > 1e-10
    return float((1 - error[varies] / variance[varies]).mean()) if varies.any() else 0.0


def accuracy(predicted: Tensor, truth: Tensor) -> float:
    return float((predicted == truth).double().mean())


def ridge(x: Tensor, y: Tensor, other: Tensor) -> list[Tensor]:
    """Fits (N, D) numbers to standardised features, and predicts for `other` at each penalty."""
    values, vectors = torch.linalg.eigh(x.T @ x / len(x))
    rotated, other = vectors.T @ (x.T @ (y - y.mean(0))) / len(x), other @ vectors
    penalties = 10.0 ** np.arange(-5, 4)
    return [y.mean(0) + other @ (rotated / (values[:, None] + penalty)) for penalty in penalties]


def logistic(x: Tensor, y: Tensor, other: Tensor) -> list[Tensor]:
    """As `ridge`, for (N,) classes. Each penalty starts from the last one's weights."""
    x, other = (F.pad(part.float(), (0, 1), value=1.0) for part in (x, other))
    weights = torch.zeros(x.shape[1], int(y.max()) + 1, requires_grad=True)

    def solve(penalty: float) -> Tensor:
        def loss() -> Tensor:
            weights.grad = None
            total = F.cross_entropy(x @ weights, y) + penalty / 2 * weights[:-1].square().sum()
            total.backward()
            return total

        torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe").step(loss)
        return (other @ weights.detach()).argmax(-1)

    return [solve(penalty) for penalty in (1.0, 1e-2, 1e-4)]


def score(features: Episodes, targets: Episodes) -> float:
    """Returns the held-out R² for (T, D) numbers, or the accuracy for (T,) whole numbers."""
    fit, measure = (logistic, accuracy) if targets[0].ndim == 1 else (ridge, r_squared)
    known, held_out = split(list(zip(features, targets, strict=True)))
    count = len(known) - max(len(known) // 5, 1)

    def scores(train: Sequence[tuple], test: Sequence[tuple]) -> list[float]:
        x, y, other, truth = (_joined(c) for part in (train, test) for c in zip(*part, strict=True))
        mean, std = x.mean(0), x.std(0, correction=0)
        # A unit that hardly moves would otherwise be blown up, with its rounding errors.
        std = std.clamp(min=1e-3 * float(std.max()) + 1e-12)
        return [measure(guess, truth) for guess in fit((x - mean) / std, y, (other - mean) / std)]

    return scores(known, held_out)[int(np.argmax(scores(known[:count], known[count:])))]


def chance(targets: Episodes) -> float:
    """Returns the score of always answering with the mean, or with the commonest class."""
    known, held_out = map(_joined, split(targets))
    if known.ndim == 1:
        return accuracy(known.mode().values, held_out)
    return r_squared(known.mean(0), held_out)


def _joined(episodes: Episodes) -> Tensor:
    joined = torch.from_numpy(np.concatenate(episodes))
    return joined.long() if joined.ndim == 1 else joined.double()


def thumbnails(frames: np.ndarray, masks: np.ndarray | None, cells: int) -> np.ndarray:
    """Averages (T, H, W, 3) frames into (T, 3·cells²), leaving out the masked pixels.

    A cell that is all mask takes the frame's mean, so that no hole tells where the foreground is.
    """
    x = torch.from_numpy(frames).movedim(-1, 1).float() / 255
    keep = torch.ones_like(x[:, :1]) if masks is None else torch.from_numpy(~masks)[:, None].float()
    whole = (x * keep).sum((2, 3), keepdim=True) / keep.sum((2, 3), keepdim=True).clamp(min=1)
    total, share = (F.adaptive_avg_pool2d(part, cells) for part in (x * keep, keep))
    return torch.where(share > 0, total / share, whole).flatten(1).numpy()


def components(backgrounds: Episodes) -> list[np.ndarray]:
    """Projects (T, ...) backgrounds on the leading principal axes of the fitted episodes."""
    flat = [episode.reshape(len(episode), -1).astype(float) for episode in backgrounds]
    known = np.concatenate(split(flat)[0])
    mean = known.mean(0)
    axes = np.linalg.svd(known - mean, full_matrices=False)[2][:COMPONENTS]
    return [(episode - mean) @ axes.T for episode in flat]
