"""Teaches the network of `allweather.fitting.perceptual` to copy a ResNet-18's first layers.

    python scripts/distil_features.py general.h5 resnet.safetensors --minutes 3

It sees clean and corrupted frames of the file that make_general_data.py writes.
"""

import argparse
import shlex
import sys
import time
from pathlib import Path

import numpy as np
import torch
from fit_general import FeatureLoss

from allweather.compute.devices import autocast, channels_last, describe_device, keep_freed_memory
from allweather.compute.optim import ConvOptimizer, warmup_decay
from allweather.compute.weights import Weights
from allweather.core.provenance import COMMAND, provenance
from allweather.corruptions.operators import VDCS, corrupt
from allweather.fitting.data import load_by_size, open_files
from allweather.fitting.perceptual import FeatureNet, feature_distance

BATCH, CROP = 16, 80


def draw(groups: list[np.ndarray], rng: np.random.Generator) -> torch.Tensor:
    """Crops of one group's frames, of which a quarter are corrupted."""
    frames = groups[rng.integers(len(groups))]
    top, left = (rng.integers(side - CROP + 1) for side in frames.shape[1:3])
    crops = frames[rng.integers(len(frames), size=BATCH), top : top + CROP, left : left + CROP]
    name = VDCS[rng.integers(len(VDCS))].name
    crops[::4] = corrupt(crops[::4], name, 0.6 * rng.random(), seed=int(rng.integers(2**31)))
    return torch.from_numpy(crops).movedim(-1, 1) / 127.5 - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=3)
    args = parser.parse_args()
    COMMAND.set(shlex.join(["python", *sys.argv]))
    keep_freed_memory()
    torch.manual_seed(0)
    rng, device = np.random.default_rng(0), torch.device("cpu")
    by_size, _ = load_by_size(open_files([args.data]), 0)
    groups = [one.full.numpy() for one in by_size if min(one.full.shape[1:3]) >= CROP]
    teacher, net = FeatureLoss(), channels_last(FeatureNet(), device)
    optimizer = ConvOptimizer(net, 5e-3, 0.01, muon=True)
    losses, started = [], time.process_time()
    while (progress := (time.process_time() - started) / (60 * args.minutes)) < 1:
        x = draw(groups, rng)
        with autocast(device):
            loss = feature_distance(net(x), teacher.features(x)).mean()
        net.zero_grad()
        loss.backward()
        optimizer.step(warmup_decay(progress))
        losses.append(loss.item())
    budget = {"updates": len(losses), "seconds": 60 * args.minutes}
    facts = provenance(describe_device(device), seed=0, budget=budget)
    Weights("features", net.state_dict(), {}, facts).save(args.out, half=True)
    print(f"{len(losses)} updates, cosine distance {np.mean(losses[-100:]):.3f}")


if __name__ == "__main__":
    main()
