"""What a user's policy holds: its networks, its generators, and whatever it remembers."""

import collections
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from allweather.core.modules import is_users

MAX_OBJECTS = 200_000

_OPAQUE = (str, bytes, int, float, type(None), types.ModuleType)
_LOOKED_INTO = (torch.nn.Module, types.SimpleNamespace)


@dataclass(frozen=True, eq=False)
class Variable:
    """A name in a closure, a module, a class or an object's slots."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]

    @classmethod
    def attribute(cls, owner: Any, name: str) -> "Variable":
        return cls(partial(getattr, owner, name, None), partial(setattr, owner, name))

    @classmethod
    def item(cls, owner: Any, key: Any) -> "Variable":
        return cls(partial(owner.__getitem__, key), partial(owner.__setitem__, key))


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
    elif isinstance(value, tuple | list | set | collections.deque):
        yield from list(value)
    elif isinstance(value, Variable):
        yield value.get()
    elif isinstance(value, types.CellType):
        if _is_filled(value):
            yield Variable.attribute(value, "cell_contents")
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.FunctionType):
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
        if is_users(value.__globals__):
            names = set(_names(value.__code__))
            yield from _globals(value.__globals__, names)
            for cell in value.__closure__ or ():
                if _is_filled(cell) and _is_users_module(cell.cell_contents):
                    yield from _globals(vars(cell.cell_contents), names)
    elif isinstance(value, gym.Env):
        yield getattr(value, "action_space", None)  # the rest is no part of a policy
    elif isinstance(value, type):
        for kind in filter(_is_users_class, value.__mro__):
            for name, member in vars(kind).items():
                if isinstance(member, types.FunctionType):
                    yield member
                elif not (name.startswith(("__", "_abc")) or hasattr(member, "__get__")):
                    yield Variable.attribute(kind, name)
    elif into_libraries or _is_users_class(type(value)) or isinstance(value, _LOOKED_INTO):
        yield from (type(value), getattr(value, "__dict__", None))
        if _is_users_class(type(value)):
            yield from (Variable.attribute(value, name) for name in getattr(value, "__slots__", ()))


def _globals(variables: dict[str, Any], names: set[str]) -> Iterator[Variable]:
    """Yields the named variables of a module, and of the user's modules among those."""
    for name in sorted(names & variables.keys()):
        value = variables[name]
        if not isinstance(value, types.ModuleType):
            yield Variable.item(variables, name)
        elif _is_users_module(value):
            yield from _globals(vars(value), names - {name})


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_users(vars(value))


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return is_users(vars(module) if module else {"__name__": kind.__module__})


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
