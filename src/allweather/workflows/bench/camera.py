"""A camera's frames through the default Mender, beside ACO-MoE at the same size."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from allweather.adapter.backends.network import open_network
from allweather.adapter.models.aco_moe import AcoMoe
from allweather.adapter.models.mender import Mender
from allweather.adapter.models.monitor import Monitor
from allweather.adapter.runtime import Adapter
from allweather.compute.weights import Weights
from allweather.fitting.recipe import PRESETS, build_mender, build_net
from allweather.media.frames import Size


def camera_calls(device: torch.device, size: Size) -> Iterator[Callable[[], object]]:
    """Yields a call for each network, which repairs a stream's next frame without scaling it."""
    frame = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    nets: dict[str, Mender | AcoMoe] = {
        "mender": build_mender(PRESETS["compact"], 0, size, masks=False),
        "moe": build_net(PRESETS["moe"], 0, num_tasks=1),
    }
    for model, net in nets.items():
        net.monitor = Monitor(net.shape.widths[-1])
        config = {"model": model, "architecture": vars(net.shape), "size": size, "masks": False}
        config |= {"output": "restored", "tasks": [], "scenes": [], "monitor": True}
        network = open_network(Weights("adapter", net.state_dict(), config), device, None)
        yield functools.partial(Adapter(network, model).stream(), frame)
