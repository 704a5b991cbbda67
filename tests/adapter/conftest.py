"""Menders of random weights. A fresh one is the identity, which would hide most faults."""

import pytest
import torch

from allweather.adapter.models.mender import Mender, MenderShape
from allweather.adapter.models.monitor import Monitor
from allweather.compute.weights import Weights

SMALL = MenderShape((8, 16), 16, 8, True)


def _random_mender(shape=SMALL, monitor=True):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        net = Mender(shape)
        net.monitor = Monitor(shape.widths[-1]) if monitor else None
        for parameter in net.parameters():
            if not parameter.any():
                parameter.normal_(0, 0.3 / parameter[0].numel() ** 0.5)
        for module in net.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.05, 0.2)
        net.overall.bias[:2] = torch.tensor([0.5, -3])  # a gate ajar, and a frame of its own
    return net.eval().requires_grad_(False)


def _save_mender(path, shape=SMALL, monitor=True):
    config = {
        "model": "mender",
        "architecture": vars(shape),
        "size": [24, 32],
        "output": "restored",
        "tasks": [],
        "scenes": [],
        "suites": ["vdcs"],
        "masks": shape.masks,
        "monitor": monitor,
    }
    Weights("adapter", _random_mender(shape, monitor).state_dict(), config).save(path)
    return path


@pytest.fixture(scope="session")
def save_mender():
    return _save_mender


@pytest.fixture(scope="session")
def mender_file(tmp_path_factory):
    return _save_mender(tmp_path_factory.mktemp("mender") / "adapter.safetensors")
