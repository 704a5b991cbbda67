"""Between a user's environment and an agent, which sees one frame and acts in [−1, 1]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.media.frames import Size, resize_frames, resize_masks
from allweather.rollout.policy import Policy, Rngs
from allweather.wrappers.cameras import Camera
from allweather.wrappers.transform import Info, Sample, unstack


@dataclass(frozen=True)
class Actions:
    """An agent's actions: `size` numbers in [−1, 1] or, if `discrete`, one of `size` choices."""

    size: int
    discrete: bool = False

    @property
    def space(self) -> gym.Space:
        """Their Gymnasium space."""
        if self.discrete:
            return gym.spaces.Discrete(self.size)
        return gym.spaces.Box(-1.0, 1.0, (self.size,), np.float32)


@dataclass(frozen=True)
class Interface:
    """How an environment's observations become frames, and an agent's actions the environment's.

    Attributes:
        camera: Where the frame is. Of a stack, the newest is taken.
        size: (H, W) that it is scaled to.
        low: The lowest actions, as a nested list, or the first of a discrete space.
        high: The highest actions, or the last of a discrete space.
        discrete: Whether the action is one whole number.
    """

    camera: Camera
    size: Size
    low: Any
    high: Any
    discrete: bool

    @classmethod
    def of(cls, name: str, cameras: Sequence[Camera], space: gym.Space, size: Size) -> "Interface":
        """Describes an environment, or refuses one that no agent can take."""
        if len(cameras) > 1:
            names = ", ".join(camera.name for camera in cameras)
            raise InputError(
                f"Agents learn from one camera, and {name} has {names}. Choose with --cameras."
            )
        if not (bounds := _bounds(space)):
            raise InputError(
                f"Agents need actions in a bounded Box of floats, or Discrete ones, and {name} has "
                f"{space}. Convert them in a wrapper, and pass a factory that applies it."
            )
        return cls(cameras[0], size, *bounds)

    @property
    def actions(self) -> Actions:
        """What the agent gives."""
        size = self.high - self.low + 1 if self.discrete else math.prod(np.shape(self.low))
        return Actions(size, self.discrete)

    def frame(self, obs: Any) -> np.ndarray:
        """Returns one observation's frame, (H, W, 3) uint8."""
        return resize_frames(self.camera.read(obs)[-1:], self.size)[0].copy()

    def transform(self, samples: Sequence[Sample]) -> None:
        """A `Transform` that leaves of each observation only that frame."""
        for sample in samples:
            sample.obs = self.frame(sample.obs)

    def action(self, action: np.ndarray) -> np.ndarray:
        """Returns the environment's form of one action."""
        if self.discrete:
            return np.array(self.low + int(action))
        low, high = np.array(self.low), np.array(self.high)
        return (low + (high - low) * (action.reshape(low.shape) + 1) / 2).astype(np.float32)


def _bounds(space: gym.Space) -> tuple[Any, Any, bool] | None:
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start), int(space.start + space.n - 1), True
    if isinstance(space, gym.spaces.Box) and space.dtype.kind == "f" and space.is_bounded():
        return space.low.tolist(), space.high.tolist(), False
    return None


class AgentView(gym.Wrapper):
    """Gives an environment an agent's actions. Its frames are left to `Interface.transform`.

    Its `info` keeps only what agents and probes read: the rest may hold anything, and could not
    leave a worker process. With `state`, that includes a `state` that the environment tells.
    """

    def __init__(self, env: gym.Env, interface: Interface, state: bool = False) -> None:
        super().__init__(env)
        self.action_space = interface.actions.space
        self._interface = interface
        self._kept = {"is_success", "success", "corruption", "clip", "mask"}
        if state:
            self._kept.add("state")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Info]:
        obs, info = self.env.reset(seed=seed)
        return obs, self._filtered(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        obs, reward, terminated, truncated, info = self.env.step(self._interface.action(action))
        return obs, reward, terminated, truncated, self._filtered(info)

    def _filtered(self, info: Info) -> Info:
        kept = {key: info[key] for key in self._kept & info.keys()}
        for key in ("corruption", "mask"):
            if isinstance(kept.get(key), dict):
                kept[key] = kept[key].get(self._interface.camera.name)
        if isinstance(mask := kept.pop("mask", None), np.ndarray) and mask.ndim == 2:
            kept["mask"] = resize_masks(mask[None], self._interface.size)[0]
        return kept


class InterfacedPolicy(Policy):
    """An agent's policy, as the user's environment needs it."""

    def __init__(self, policy: Policy, interface: Interface) -> None:
        self.inner = policy
        self.interface = interface
        self.spec = policy.spec

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        frames = np.stack([self.interface.frame(member) for member in unstack(obs)])
        actions, state = self.inner.step(frames, state, rng)
        return np.stack([self.interface.action(action) for action in actions]), state

    def check_spaces(self, observations: gym.Space, actions: gym.Space) -> None:
        camera, known = self.interface.camera, self.interface
        try:
            shape = camera.get(observations).shape
        except (KeyError, IndexError, TypeError):
            shape = None
        same_actions = _bounds(actions) == (known.low, known.high, known.discrete)
        if shape != camera.layout.shape or not same_actions:
            raise InputError(
                f"The policy {self.name} was trained on images of shape {camera.layout.shape}"
                f"{f' under {camera.name!r}' if camera.name else ''} and actions from {known.low} "
                f"to {known.high}. This environment has {observations} and {actions}. Use the "
                "environment that it was trained on."
            )


def bare_policy(policy: Policy) -> Policy:
    """Returns an agent's policy on frames, without any `Interface` around it."""
    return policy.inner if isinstance(policy, InterfacedPolicy) else policy
