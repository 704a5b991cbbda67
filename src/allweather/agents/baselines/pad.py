"""PAD (Hansen et al. 2021): an inverse model shares the first convolutions, and goes on learning
at test time, where it needs no reward.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents import sac
from allweather.agents.base import Batch, Learner
from allweather.agents.baselines import cropping
from allweather.agents.blocks import layers, random_crop
from allweather.agents.controller import ControllerPolicy, TrainedPolicy, push_frame
from allweather.agents.pixel import pixel_agent
from allweather.agents.setup import Setup
from allweather.compute.acceleration import Acceleration
from allweather.core.bounds import Count, Share
from allweather.core.errors import InputError
from allweather.media.frames import Size
from allweather.rollout.interface import Actions


@dataclass(frozen=True)
class Settings(cropping.Settings):
    """PAD.

    Attributes:
        shared_convs: The first convolutions, which the inverse model shares. It has its own copy of
            the rest.
        aux_rate: The inverse model's learning rate in training.
        adapt_rate: That at test time.
        adapt_batch: Crops of the last transition in each update at test time.
    """

    shared_convs: Count = 8
    aux_rate: Share = 1e-3
    adapt_rate: Share = 1e-3
    adapt_batch: Count = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shared_convs >= len(self.kernels):
            raise InputError(
                f"shared_convs must be fewer than the {len(self.kernels)} kernels; got "
                f"{self.shared_convs}."
            )


class Net(cropping.Net):
    """The encoder, the actor and the inverse model."""

    def __init__(self, settings: Settings, size: Size, actions: Actions) -> None:
        super().__init__(settings, size, actions)
        self._cut = 2 * settings.shared_convs  # each has its ReLU
        self.aux_convs = copy.deepcopy(self.encoder.layers[self._cut :])
        self.aux_trunk = layers.trunk(self.encoder.features, settings.trunk_width)
        inputs = 2 * settings.trunk_width
        self.inverse = layers.Mlp(inputs, settings.width, 2, actions.size, layers.relu_layer)
        for part in (self.aux_convs, self.aux_trunk, self.inverse):
            part.apply(sac.delta_orthogonal)

    def aux_weights(self) -> list[nn.Parameter]:
        shared = self.encoder.layers[: self._cut]
        return sac.weights_of(shared, self.aux_convs, self.aux_trunk, self.inverse)

    def inverse_loss(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """MSE(MLP[e(o), e(o')], a), of two views."""
        shared = self.encoder.layers[: self._cut](self.encoder.prepare(torch.cat([obs, next_obs])))
        e = self.aux_trunk(layers.flatten_maps(self.aux_convs(shared)))
        return F.mse_loss(self.inverse(*e.chunk(2)), action)


@dataclass
class _Adapting:
    """An episode's own networks, with its last stack and action."""

    policy: ControllerPolicy
    optimizer: torch.optim.Optimizer
    state: Any = None
    action: np.ndarray | None = None


class AdaptingPolicy(TrainedPolicy):
    """Each episode starts from the trained weights, and adapts a copy of them after every step."""

    @torch.inference_mode(False)
    def step_one(self, frame: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        episode: _Adapting = state or self._start()
        if episode.action is not None:
            self._adapt(episode, frame)
        episode.action, episode.state = episode.policy.step(frame[None], episode.state, [])
        return episode.action.copy(), episode

    def _start(self) -> _Adapting:
        net: Any = copy.deepcopy(self.net).requires_grad_()
        optimizer = torch.optim.Adam(net.aux_weights(), net.settings.adapt_rate, fused=True)
        return _Adapting(ControllerPolicy(net, self.spec, Acceleration()), optimizer)

    @torch.enable_grad()
    def _adapt(self, episode: _Adapting, frame: np.ndarray) -> None:
        net: Any = episode.policy.net
        cfg = net.settings
        (stack,) = episode.state
        next_stack = push_frame(stack, torch.tensor(frame[None], device=stack.device))
        obs, next_obs = (
            random_crop(frames.expand(cfg.adapt_batch, -1, -1, -1, -1), cfg.margin)
            for frames in (stack, next_stack)
        )
        action = obs.new_tensor(episode.action).expand(cfg.adapt_batch, -1)
        Learner.descend(episode.optimizer, net.inverse_loss(obs, action, next_obs))


class Pad(cropping.CroppingSac):
    Net = Net
    Trained = AdaptingPolicy

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.aux_optimizer = self.adam(self.net.aux_weights(), settings.aux_rate)

    def aux_loss(self, batch: Batch, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return self.net.inverse_loss(obs, action, next_obs)


PRESETS = {
    "default": Settings(),
    "small": Settings(
        **sac.small(),
        shared_convs=2,
        aux_rate=3e-4,
        adapt_rate=1e-4,
        adapt_batch=8,
    ),
    "debug": Settings(**sac.DEBUG, shift=2, shared_convs=1, adapt_batch=2),
}
PAD = pixel_agent(Pad, PRESETS)
