"""The part of a pixel agent that acts, and the policy that runs it."""

import abc
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from allweather.compute.acceleration import Acceleration, Graphed
from allweather.core.errors import AllweatherError, InputError
from allweather.media.frames import Size, check_frames
from allweather.rollout.interface import Actions
from allweather.rollout.policy import Policy, PolicySpec, Rngs

State = tuple[Tensor, ...]


class Controller(nn.Module, abc.ABC):
    """The networks that a trained agent keeps. Frames are (B, H, W, 3) uint8.

    Attributes:
        stack: How many frames it looks at. By default they are its state, (B, stack, H, W, 3).
        agent_steps: How many training has taken, as a tensor, for schedules.
    """

    stack = 1
    agent_steps: Tensor

    def __init__(self, settings: Any, size: Size, actions: Actions) -> None:
        super().__init__()
        self.settings = settings
        self.size = size
        self.actions = actions
        self.register_buffer("agent_steps", torch.zeros(()), persistent=False)

    def initial_state(self, frame: Tensor) -> State:
        """Returns the state before an episode's first frame."""
        return (frame[:, None].repeat(1, self.stack, 1, 1, 1),)

    @abc.abstractmethod
    def act(self, frame: Tensor, state: State, explore: bool) -> tuple[Tensor, State]:
        """Returns (B, A) actions in [−1, 1], or (B,) discrete ones, and the next state.

        It may draw from PyTorch's generator, and must not read tensors on the host.
        """

    def beliefs(self, frames: Tensor, actions: Tensor) -> dict[str, Tensor]:
        """Returns the (B, T, D) latents of whole episodes, "state" and perhaps "noise", if any.

        Each of the (B, T, ...) actions led to its row's frame.
        """
        return {}

    def fresh(self) -> "Controller":
        """Returns the same networks as training would start them."""
        return type(self)(self.settings, self.size, self.actions).eval()

    def cells(self) -> Iterable[nn.Module]:
        """The modules that are worth compiling. Each must have a `forward` from outside `nn`."""
        return ()


class WorldModel(Controller):
    """A controller that can draw what it expects to see."""

    @abc.abstractmethod
    def open_loop(self, frames: Tensor, actions: Tensor) -> Tensor:
        """Watches (B, K, H, W, 3) frames, then imagines on. Returns (B, T, H, W, 3) in [0, 1].

        `actions` has T rows, each with the action that led to that row's frame.
        """

    def redraw(self, frames: Tensor, actions: Tensor) -> dict[str, Tensor]:
        """Returns what it makes of (B, T, H, W, 3) frames as it watches them, by caption."""
        return {"rebuilt": self.open_loop(frames, actions)}


def push_frame(stack: Tensor, frame: Tensor) -> Tensor:
    """Drops the oldest of (B, T, H, W, 3) frames, and adds the newest."""
    return torch.cat([stack[:, 1:], frame[:, None]], dim=1)


def check_frame_size(obs: Any, spec: PolicySpec) -> None:
    """Refuses a batch that is not one frame of a policy's size for each episode."""
    if check_frames(obs).shape[1:-1] != spec.size:
        raise InputError(
            f"This policy takes one frame of size {spec.size} a step; got shape "
            f"{obs.shape[1:]}. Make the environment with that size."
        )


class ControllerPolicy(Policy):
    """Runs a controller on a whole batch, with PyTorch's generator, as training does."""

    def __init__(
        self, net: Controller, spec: PolicySpec, acceleration: Acceleration, explore: bool = False
    ) -> None:
        self.net = net
        self.spec = spec
        self._acceleration = acceleration
        self._explore = explore
        self._run = Graphed(self._act) if acceleration.graphs else self._act

    def _act(self, frame: Tensor, *state: Tensor) -> State:
        with torch.no_grad(), self._acceleration.computing(frame.device):
            action, state = self.net.act(frame, state, self._explore)
        return action, *state

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        frame = torch.from_numpy(obs.copy()).to(self.net.agent_steps.device)
        action, *state = self._run(frame, *state or self.net.initial_state(frame))
        action = action if self.net.actions.discrete else action.float().clamp(-1, 1)
        if not np.isfinite(chosen := action.cpu().numpy()).all():
            raise AllweatherError(
                "Training diverged: the agent's actions are no longer finite. Its run folder keeps "
                "the last good checkpoint, if any. Start again with a lower learning rate."
            )
        return chosen, state


class TrainedPolicy(ControllerPolicy):
    """Runs episodes one by one, each with its generator, so that no return depends on its batch."""

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        check_frame_size(obs, self.spec)
        steps = []
        generator = torch.default_generator
        if self.net.agent_steps.device.type == "cuda":
            generator = torch.cuda.default_generators[self.net.agent_steps.device.index]
        before = generator.get_state()
        for frame, carry, stream in zip(obs, state or [None] * len(obs), rng, strict=False):
            generator.manual_seed(int(stream.integers(2**63)))
            steps.append(self.step_one(frame, carry))
        generator.set_state(before)
        return np.concatenate([action for action, _ in steps]), [carry for _, carry in steps]

    def step_one(self, frame: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        """Returns a (1, A) action for one episode's (H, W, 3) frame, and its next state."""
        return super().step(frame[None], state, [])

    def check_spaces(self, observations: gym.Space, actions: gym.Space) -> None:
        if actions.shape != self.net.actions.space.shape:
            raise InputError(
                f"The policy {self.name} gives actions in {self.net.actions.space}, and this "
                f"environment takes {actions}. Use the environment that it was trained on."
            )
