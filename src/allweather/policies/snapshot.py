"""Putting back what a user's policy has changed, but for what is only a record of its work."""

import collections
import copy
import enum
import operator
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from allweather.policies.memory import Variable, reachable

MAX_COPIED_BYTES = 2**28  # of arrays and tensors; a large network is not held twice


class Change(enum.Enum):
    """What a change looks like. All but `MEMORY` may be a record that the user wants to read."""

    MEMORY = "a value was replaced"
    ADDED = "a dict gained a key"
    COUNTED = "a whole number rose"
    LOGGED = "a list or a set grew"


Undo = tuple[Change, Callable[[], Any]]


class Snapshot:
    """The contents of variables, containers, arrays and generators, to be put back in place."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._saved: list[tuple[Any, Any]] = []
        room = MAX_COPIED_BYTES
        for value in objects:
            if _is_array(value):
                if value.nbytes <= room:
                    room -= value.nbytes
                    self._saved.append(
                        (value, value.copy() if _is_numpy(value) else value.detach().clone())
                    )
            elif isinstance(value, dict | list | set | collections.deque):
                self._saved.append((value, copy.copy(value)))
            elif variable := _as_variable(value):
                self._saved.append((variable, variable.get()))

    def restore(self, keep: Collection[Change] = ()) -> None:
        """Undoes all but those kinds of change. A count beside memory is part of that memory."""
        with torch.no_grad():
            changes = [change for pair in self._saved for change in _changes(*pair)]
            if any(kind is Change.MEMORY for kind, _ in changes):
                keep = set(keep) - {Change.COUNTED}
            for kind, undo in changes:
                if kind not in keep:
                    undo()


def _changes(value: Any, saved: Any) -> Iterator[Undo]:
    if isinstance(value, Variable):
        yield from _rebinding(value, saved)
    elif _is_numpy(value):
        if value.tobytes() != saved.tobytes():
            yield Change.MEMORY, partial(np.copyto, value, saved)
    elif _is_array(value):
        if value.shape == saved.shape and not torch.equal(value, saved):
            yield Change.MEMORY, partial(value.data.copy_, saved)
    elif isinstance(value, dict) and saved.keys() <= value.keys():
        for key in value:
            if key in saved:
                yield from _rebinding(Variable.item(value, key), saved[key])
            elif not _holds_network(value[key]):
                yield Change.ADDED, partial(value.pop, key)
    elif isinstance(value, list) and len(value) == len(saved):
        for index, old in enumerate(saved):
            yield from _rebinding(Variable.item(value, index), old)
    elif _has_grown(value, saved):
        yield Change.LOGGED, partial(_refill, value, saved)
    elif len(value) != len(saved) or not all(map(operator.is_, value, saved)):
        yield Change.MEMORY, partial(_refill, value, saved)


def _rebinding(variable: Variable, old: Any) -> Iterator[Undo]:
    """A network that was loaded on first use stays."""
    if (new := variable.get()) is not old and not (old is None and _holds_network(new)):
        is_count = type(new) is type(old) is int and new >= old
        yield Change.COUNTED if is_count else Change.MEMORY, partial(variable.set, old)


def _has_grown(value: Any, saved: Any) -> bool:
    if isinstance(value, set):
        return value >= saved
    return (
        isinstance(value, list) and len(value) > len(saved) and all(map(operator.is_, value, saved))
    )


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _as_variable(value: Any) -> Variable | None:
    """A generator's state counts as one."""
    if isinstance(value, np.random.Generator):
        return Variable.attribute(value.bit_generator, "state")
    if isinstance(value, np.random.RandomState | torch.Generator):
        return Variable(value.get_state, value.set_state)
    if type(value) is random.Random:
        return Variable(value.getstate, value.setstate)
    return value if isinstance(value, Variable) else None


def _holds_network(value: Any) -> bool:
    return any(isinstance(one, torch.nn.Module) for one in reachable(value, into_libraries=True))


def _is_numpy(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.writeable


def _is_array(value: Any) -> bool:
    return _is_numpy(value) or type(value) in (torch.Tensor, torch.nn.Parameter)
