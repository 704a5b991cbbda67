"""Users' own policies: a function, or a class or an object with `reset` and `act`."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core.errors import InputError
from allweather.rollout.policy import Policy, PolicySpec, Rngs


class CallablePolicy(Policy):
    """Calls a user's code once for each observation."""

    def __init__(self, target: Any, name: str) -> None:
        self.name = name
        # An object keeps the state of one episode inside itself.
        self.batched = not hasattr(target, "act")
        self._target = target
        self._act = target if self.batched else target.act
        if isinstance(spec := getattr(target, "spec", None), PolicySpec):
            self.spec = spec

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        with _blaming(f"The policy {self.name}"):
            if state is None and hasattr(self._target, "reset"):
                self._target.reset()
            return np.stack([np.asarray(self._act(one), np.float32) for one in obs]), "started"


def wrap_callable(target: Any, name: str | None = None) -> Policy:
    """Returns a `Policy` for a function, a class or an object."""
    name = name or getattr(target, "__name__", type(target).__name__)
    if isinstance(target, type):
        with _blaming(f"Creating the policy {name}"):
            target = target()
    if isinstance(target, Policy):
        return target
    if not callable(getattr(target, "act", target)):
        raise InputError(
            f"{name} is not a policy. Give a function from observation to action, or a class or "
            "an object with `reset` and `act`."
        )
    return CallablePolicy(target, name)


def import_policy(source: str) -> Policy:
    """Imports `module:name`, looking in the current folder too."""
    module_name, _, name = source.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with _blaming(f"Importing the policy {source}"):
        target = getattr(importlib.import_module(module_name), name)
    return wrap_callable(target, source)


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Turns an exception in a user's code into one line that says where it was raised."""
    try:
        yield
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        theirs = last.filename != __file__ and not last.filename.startswith("<")
        place = f" ({last.filename}, line {last.lineno})" if theirs else ""
        raise InputError(f"{what} raised {type(error).__name__}: {error}{place}") from error
