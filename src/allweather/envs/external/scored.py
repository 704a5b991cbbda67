"""The outermost wrapper of a user's environment: its actions, its rewards and its end."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.core.global_rngs import GlobalRngs
from allweather.core.imports import wrap_user_errors
from allweather.core.seeds import derive_seed
from allweather.envs.external.observed import Tap
from allweather.wrappers.api import check_reset, check_step
from allweather.wrappers.transform import Info

# Beyond this, the square of a return overflows.
MAX_REWARD = 1e100


class Scored(gym.Wrapper):
    """Checks what passes between the runner and a user's environment, and cuts episodes off.

    Args:
        name: What errors call it.
        tap: What lies under the user's `preprocess` wrappers, if there are any.
        monitored: Where a monitor lies among the wrappers, takes rewards and the episode's end
            from it, as `evaluate_policy` does. After a lost life the game then goes on, with
            `restarted` in `info`.
    """

    def __init__(
        self,
        env: gym.Env,
        name: str,
        max_steps: int,
        tap: Tap | None = None,
        monitored: bool = False,
    ) -> None:
        super().__init__(env)
        self.tap = tap
        self._name = name
        self._max_steps = max_steps
        self._monitor = Monitor.find(env) if monitored else None
        self._rngs = GlobalRngs(0)
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._steps = 0
        if seed is not None:
            self._rngs = GlobalRngs(derive_seed(seed, "preprocess"))
        obs, info = self._call("reset", seed=seed, options=options)
        if self._monitor:
            self._monitor.start()
        return obs, self._completed(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        self._steps += 1
        obs, reward, terminated, truncated, info = self._call("step", self._checked(action))
        terminated, truncated = self._flag(terminated), self._flag(truncated)
        if self._monitor:
            reward = self._monitor.reward()
            if terminated and not truncated and "episode" not in info:
                next_obs, _ = self._call("reset")
                if not self._monitor.was_reset():
                    obs, terminated, info = next_obs, False, info | {"restarted": True}
                    reward += self._monitor.reward()
        truncated = truncated or self._steps >= self._max_steps
        return obs, self._scalar(reward), terminated, truncated, self._completed(info)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if not self.tap:
            return getattr(self.env, method)(*args, **kwargs)
        self.tap.agent_step = self._steps
        with wrap_user_errors("A wrapper of `preprocess`"), self._rngs:
            result = getattr(self.env, method)(*args, **kwargs)
        return (check_step if method == "step" else check_reset)(result, "`preprocess`")

    def _completed(self, info: Info) -> Info:
        if self.tap:
            info = info | self.tap.latest
        with contextlib.suppress(AttributeError):
            masks = self.env.get_wrapper_attr("action_masks")
            with wrap_user_errors(f"`action_masks` of {self._name}"):
                info = info | {"action_masks": masks() if callable(masks) else masks}
        return info

    def _checked(self, action: Any) -> Any:
        space, array = self.action_space, np.asarray(action)
        if array.size == 1 and np.prod(space.shape or ()) == 1:
            array = array.reshape(space.shape or ())
        if array.shape == space.shape and np.isfinite(array).all():
            if isinstance(space, gym.spaces.Box):
                return array.clip(space.low, space.high).astype(space.dtype)
            whole = array.astype(space.dtype)
            if (whole == array).all() and space.contains(whole):
                return whole if whole.ndim else int(whole)
        raise InputError(
            f"The actions of {self._name} are {space}; the policy gave {array} of shape "
            f"{array.shape}. Use a policy that was made for this environment."
        )

    def _scalar(self, reward: Any) -> float:
        number = one_number(reward)
        if number is None:
            raise InputError(
                f"{self._name} gave the reward {reward!r}, and a score needs one number a step. "
                "Reduce it in a wrapper, as in gymnasium.wrappers.TransformReward(env, sum)."
            )
        if not abs(number) < MAX_REWARD:
            raise InputError(
                f"{self._name} gave a reward of {number}, which cannot be scored. Bound it in a "
                "wrapper, such as gymnasium.wrappers.ClipReward."
            )
        return number

    def _flag(self, flag: Any) -> bool:
        if flag is not None and one_number(flag) is None:
            raise InputError(
                f"{self._name} gave {flag!r} for `terminated` or `truncated`, which must each be "
                "one bool. Pass a factory that builds one world with one agent."
            )
        return bool(one_number(flag))


def one_number(value: Any) -> float | None:
    """Reads a number or a bool, bare or alone in a list, an array or a tensor. Else gives None.

    >>> one_number([False]), one_number(np.float32([[2]])), one_number([1, 2]), one_number("1")
    (0.0, 2.0, None, None)
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return one_number(value[0]) if len(value) == 1 else None
    return float(value) if hasattr(value, "__float__") else None


class Monitor:
    """Reads Stable-Baselines3's `Monitor` or Gymnasium's `RecordEpisodeStatistics`.

    Either sees the rewards before they are clipped or scaled, and the game before lives end it.
    """

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._steps = 0
        self._paid = 0.0

    @classmethod
    def find(cls, env: gym.Env) -> "Monitor | None":
        """Returns the outermost of the first kind among the wrappers, or else of the second."""
        sb3 = sys.modules.get("stable_baselines3.common.monitor")  # whoever holds one has it
        kinds = (sb3.Monitor if sb3 else (), gym.wrappers.RecordEpisodeStatistics)
        found = (layer for kind in kinds for layer in layers(env) if isinstance(layer, kind))
        return next(map(cls, found), None)

    def start(self) -> None:
        """Begins an episode. What the reset earned is paid with the first step."""
        self._steps, self._paid = 0, 0.0

    def reward(self) -> float:
        """Returns what the monitor has counted since the last call."""
        if isinstance(self._wrapper, gym.wrappers.RecordEpisodeStatistics):
            reward = self._wrapper.episode_returns - self._paid
        else:
            reward = sum(self._wrapper.rewards[self._steps :])
        self._steps, self._paid = self._length(), self._paid + reward
        return reward

    def was_reset(self) -> bool:
        """Whether a reset has reached it since the last reward. One for a lost life does not."""
        return self._length() < self._steps

    def _length(self) -> int:
        if isinstance(self._wrapper, gym.wrappers.RecordEpisodeStatistics):
            return self._wrapper.episode_lengths
        return len(self._wrapper.rewards)


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """Yields an environment's wrappers from the outside in, and then the environment."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env
