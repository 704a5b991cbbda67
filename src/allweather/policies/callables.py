"""Users' policies: a function, an object with `reset` and `act`, or a `Policy` subclass."""

import logging
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from allweather.core.errors import InputError
from allweather.core.imports import wrap_user_errors
from allweather.rollout.policy import Policy, PolicySpec, Rngs
from allweather.wrappers.batches import unstack

log = logging.getLogger(__name__)


class UserPolicy(Policy):
    """Calls a user's code, checks what it returns, and reports its errors in one line."""

    def __init__(self, target: Any, name: str) -> None:
        self.name = name
        self._target = target
        # In a network, `act` is often an activation layer.
        act = getattr(target, "act", None)
        self._act = target if act is None or isinstance(act, torch.nn.Module) else act
        if not callable(self._act):
            raise InputError(
                f"{name} is not a policy. Give a function from observation to action, or a class "
                "or an object with `reset` and `act`."
            )
        if isinstance(target, Policy):
            self.batched, self.hash = target.batched, target.hash
            self.training_seed = target.training_seed
        else:
            # An object keeps the state of one episode inside itself.
            self.batched = self._act is target and not hasattr(target, "reset")
        spec = getattr(target, "spec", None)
        if isinstance(spec, PolicySpec):
            self.spec = spec
        elif spec is not None:
            log.warning("The `spec` of %s is not an allweather.PolicySpec, and is ignored.", name)
        if isinstance(target, torch.nn.Module) and target.training:
            log.warning("The policy %s is in training mode. Call .eval() on it.", name)

    def check_spaces(self, observations: gym.Space, actions: gym.Space) -> None:
        if isinstance(self._target, Policy):
            self._target.check_spaces(observations, actions)

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        result: Any
        members = unstack(obs)
        with wrap_user_errors(f"The policy {self.name}"), torch.no_grad():
            if isinstance(self._target, Policy):
                result = self._target.step(obs, state, rng)
            else:
                if state is None and hasattr(self._target, "reset"):
                    self._target.reset()
                result = [self._act(one) for one in members], "started"
        try:
            actions, state = result if isinstance(result, tuple) else ()
            batch = np.stack([_as_array(action) for action in actions])
        except (TypeError, ValueError):
            batch = np.empty(0)
        if len(batch) != len(members):
            raise InputError(
                f"The policy {self.name} did not return one array of numbers for each observation. "
                "A function or `act` returns the action alone; `step` returns (actions, state)."
            )
        return batch, state


def _as_array(action: Any) -> np.ndarray:
    is_tensor = isinstance(action, torch.Tensor)
    return np.asarray(action.detach().float().cpu() if is_tensor else action, np.float32)


def wrap_callable(target: Any, name: str | None = None) -> Policy:
    """Returns a `Policy` for a function, a class or an object. Ours pass unchanged."""
    name = name or getattr(target, "__name__", type(target).__name__)
    if isinstance(target, type):
        with wrap_user_errors(f"Creating the policy {name}"):
            target = target()
        if isinstance(target, torch.nn.Module):
            target.eval()
    if not isinstance(target, Policy):
        return UserPolicy(target, name)
    if type(target).__module__.startswith("allweather."):
        return target
    return UserPolicy(target, name if target.name == Policy.name else target.name)
