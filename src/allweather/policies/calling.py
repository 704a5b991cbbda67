"""How a user's policy is called: by which method, with which instruction, for how many actions."""

import collections
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from allweather.core.errors import InputError
from allweather.rollout.instructions import KEYS, instruction_in, unpacked

# Each method, with the key under which its kind of policy expects an instruction.
METHODS = {"act": None, "select_action": "task", "infer": "prompt"}

Queue = collections.deque[Any]


@dataclass(frozen=True)
class CallOptions:
    """`chunk` and `instruction` of `load_policy`."""

    chunk: int | None = None
    instruction: str | None = None

    def refuse(self, name: str) -> None:
        """Refuses any that is set, for a policy that takes none."""
        if given := [key for key, value in vars(self).items() if value is not None]:
            raise InputError(f"The policy {name} takes no {given[0]}. Drop --{given[0]}.")


NO_OPTIONS = CallOptions()


class Caller:
    """Gives the next action of a function, or of an object with one of `METHODS`.

    Attributes:
        action_shape: That of the environment, if there is one. It tells a chunk from an action.
    """

    def __init__(self, target: Any, name: str, options: CallOptions) -> None:
        self._name, self.options = name, options
        self.action_shape: tuple[int, ...] | None = None
        self._call: Callable[[Any], Any] = target
        self._key = None
        for method, key in METHODS.items():
            found = getattr(target, method, None)
            # In a network, `act` is often an activation layer.
            if found is not None and not isinstance(found, torch.nn.Module):
                self._call, self._key = found, key
                break
        if not callable(self._call):
            raise InputError(
                f"{name} is not a policy. Give a function from observation to action, or a class "
                "or an object with `reset` and one of `act`, `select_action` and `infer`."
            )

    def __call__(self, obs: Any, queue: Queue) -> Any:
        """`queue` holds the rest of the episode's last chunk."""
        if not queue:
            queue.extend(self._actions(self._call(self._instructed(obs))))
        return queue.popleft()

    def _instructed(self, obs: Any) -> Any:
        obs, info = unpacked(obs)
        if (given := self.options.instruction) is not None:
            if not isinstance(obs, Mapping):
                raise InputError(
                    f"An instruction reaches {self._name} in its observation, which is no dict. "
                    "Make it one with --preprocess, or drop --instruction."
                )
            keys = [key for key in KEYS if isinstance(obs.get(key), str)]
            return _Instructed({**obs, **dict.fromkeys([*keys, self._key or "task"], given)}, given)
        told = instruction_in(obs) or info.get("task")
        if told is None or not (info or self._key):
            return obs
        return _Instructed({self._key: told, **obs} if self._key else obs, told)

    def _actions(self, result: Any) -> list[Any]:
        is_answer = isinstance(result, Mapping)
        if is_answer:
            if not (keys := [key for key in ("actions", "action") if key in result]):
                raise InputError(
                    f"The policy {self._name} returned a dict with no 'actions'; it has "
                    f"{list(result)}. Return the actions under that key."
                )
            result = result[keys[0]]
        try:
            array = as_array(result)
        except (TypeError, ValueError):
            return [result]  # for the caller to refuse
        shape = self.action_shape
        if shape is None:
            shape = array.shape[-1:]
        # A row of numbers for one discrete action is likelier to be logits than a chunk.
        may_be_chunk = array.ndim > len(shape) and (bool(shape) or is_answer)
        leading = array.shape[: array.ndim - len(shape)]
        is_one_run = bool(leading) and 0 < math.prod(leading) == max(leading)
        if may_be_chunk and is_one_run and array.shape == (*leading, *shape):
            return list(array.reshape(-1, *shape)[: self.options.chunk].copy())
        if self.options.chunk:
            raise InputError(
                f"The policy {self._name} returns one action at a time, so --chunk cannot shorten "
                "its chunks. Drop it."
            )
        return [array]


class _Instructed(dict[Any, Any]):
    """Answers for the instruction under any of its usual keys, without listing them."""

    def __init__(self, obs: Mapping[Any, Any], instruction: str) -> None:
        super().__init__(obs)
        self._instruction = instruction

    def __missing__(self, key: Any) -> str:
        if key not in KEYS:
            raise KeyError(key)
        return self._instruction

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self or key in KEYS else default


def as_array(action: Any) -> np.ndarray:
    if action is None or (isinstance(action, tuple) and any(part is None for part in action)):
        raise TypeError  # NumPy would make it a NaN
    is_tensor = isinstance(action, torch.Tensor)
    return np.asarray(action.detach().float().cpu() if is_tensor else action, np.float32)
