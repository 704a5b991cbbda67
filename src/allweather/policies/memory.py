"""What a user's policy holds: its networks, its generators, and whatever it remembers."""

import collections
import copy
import functools
import random
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

MAX_OBJECTS = 200_000
MAX_COPIED_BYTES = 2**28  # of arrays and tensors; a large network is not held twice

_CONTAINERS = (list, set, collections.deque)
_OPAQUE = (str, bytes, int, float, type(None), types.ModuleType, gym.Env)
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent.parent),
)


@dataclass(frozen=True, eq=False)
class _Global:
    """A module's variable that a function names."""

    variables: dict[str, Any]
    name: str


def reachable(root: Any, into_libraries: bool) -> list[Any]:
    """Lists what code can reach through closures, attributes, containers and its module's names.

    Args:
        into_libraries: Whether to look inside the objects of installed packages too. Networks are
            always looked into.
    """
    found: dict[int, Any] = {}
    todo = collections.deque([root])
    while todo and len(found) < MAX_OBJECTS:
        value = todo.popleft()
        if id(value) not in found and not isinstance(value, _OPAQUE):
            found[id(value)] = value
            todo.extend(_parts(value, into_libraries or value is root))
    return list(found.values())


def _parts(value: Any, into_libraries: bool) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from list(value.values())
    elif isinstance(value, (tuple, *_CONTAINERS)):
        yield from list(value)
    elif isinstance(value, _Global):
        yield value.variables[value.name]
    elif isinstance(value, types.CellType):
        yield from [value.cell_contents] if value != types.CellType() else []
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.FunctionType):
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
        if _is_users(value):
            names = [name for name in _names(value.__code__) if name in value.__globals__]
            yield from (_Global(value.__globals__, name) for name in names)
    elif not isinstance(value, type) and isinstance(getattr(value, "__dict__", None), dict):
        methods = [one for kind in type(value).__mro__ for one in _users_methods(kind)]
        if into_libraries or methods or isinstance(value, torch.nn.Module | types.SimpleNamespace):
            yield from (vars(value), *methods)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _users_methods(kind: type) -> list[Any]:
    members = vars(kind).values()
    return [one for one in members if isinstance(one, types.FunctionType) and _is_users(one)]


def _is_users(function: Any) -> bool:
    return not function.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))


class Snapshot:
    """The contents of variables, containers, arrays and generators, to be put back in place."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._room = MAX_COPIED_BYTES
        self._undo = [undo for value in objects if (undo := self._save(value))]

    def restore(self) -> None:
        with torch.no_grad():
            for undo in self._undo:
                undo()

    def _save(self, value: Any) -> Callable[[], Any] | None:
        partial = functools.partial
        if isinstance(value, _Global):
            return partial(value.variables.__setitem__, value.name, value.variables[value.name])
        if isinstance(value, types.CellType) and value != types.CellType():
            return partial(setattr, value, "cell_contents", value.cell_contents)
        if isinstance(value, (dict, *_CONTAINERS)):
            return partial(_refill, value, copy.copy(value))
        if isinstance(value, np.ndarray) and value.flags.writeable and self._fits(value):
            return partial(np.copyto, value, value.copy())
        if type(value) in (torch.Tensor, torch.nn.Parameter) and self._fits(value):
            return partial(_refill_tensor, value, value.detach().clone())
        if isinstance(value, np.random.Generator):
            return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
        if isinstance(value, np.random.RandomState | torch.Generator):
            generator: Any = value
            return partial(generator.set_state, generator.get_state())
        if type(value) is random.Random:
            return partial(value.setstate, value.getstate())
        return None

    def _fits(self, array: Any) -> bool:
        fits = array.nbytes <= self._room
        self._room -= array.nbytes if fits else 0
        return fits


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _refill_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.shape == saved.shape and not torch.equal(tensor, saved):
        tensor.data.copy_(saved)


def generators(objects: Iterable[Any]) -> list[Any]:
    """Picks the random generators. A Gymnasium space makes its own only once it is asked for it."""
    found = [one.np_random if isinstance(one, gym.Space) else one for one in objects]
    kinds = (np.random.Generator, np.random.RandomState, torch.Generator)
    return [one for one in found if isinstance(one, kinds) or type(one) is random.Random]


def reseed(generator: Any, seed: int) -> None:
    """Seeds one of `generators` in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
