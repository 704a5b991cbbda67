"""Reading the pickles in Stable-Baselines3's files without running what they name.

A pickle is a program of calls. Here each call only makes a `Node` that records it. The nodes that
are needed then become arrays, spaces and known classes through this module's own code, so nothing
that a file names is ever called or changed while it is read.
"""

import functools
import importlib
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from allweather.core.imports import import_object, require

# A file may name the networks that these modules define.
_NETWORK_MODULES = {
    *(f"stable_baselines3.{name}.policies" for name in ("common", "dqn", "sac", "td3")),
    *(f"sb3_contrib.{name}.policies" for name in ("ars", "crossq", "qrdqn", "tqc")),
    *(f"sb3_contrib.common.{name}.policies" for name in ("maskable", "recurrent")),
    "stable_baselines3.common.torch_layers",
    "torch.nn.modules.activation",
    "torch.nn.modules.linear",
}


class NotAllowedError(Exception):
    """A file holds an object outside the allowed set. The message names it."""


class Node(type):
    """Stands for a name in a pickle, or for the result of calling it.

    A node is a class, because a pickle may make an instance of whatever a call returned.

    Attributes:
        module: Where the name is from.
        name: The name in that module.
        args: What it was called with, or None if it was only named.
        state: What `__setstate__` was given.
        entries: The items that were set on it.
    """

    module: str
    name: str
    args: tuple[Any, ...] | None
    state: Any
    entries: dict[Any, Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> "Node":
        return _node(cls.module, cls.name, args)

    def __setstate__(cls, state: Any) -> None:
        cls.state = state

    def __setitem__(cls, key: Any, value: Any) -> None:
        cls.entries[key] = value

    def extend(cls, items: Any) -> None:
        """Drops the items of a subclass of list, as none is allowed."""

    def __str__(cls) -> str:
        if cls.name == "_make_skeleton_class" and cls.args:
            return f"the class {cls.args[1]}"
        if cls.name in ("_make_function", "_fill_function", "_builtin_type"):
            return "a function"
        return f"{cls.module}.{cls.name}"


def _node(module: str, name: str, args: tuple[Any, ...] | None = None) -> Node:
    fields: dict[str, Any] = {
        "module": module,
        "name": name,
        "args": args,
        "state": None,
        "entries": {},
    }
    return Node("Node", (), fields | {"__new__": Node.__call__})


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Node:
        return _node(module, name)


class _Trusting(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        import_object(f"{module}:__name__", "module of")  # looks in the current folder too
        return super().find_class(module, name)


def unpickle(content: bytes, trust: bool, pick: Callable[[Any], Any] = lambda whole: whole) -> Any:
    """Reads the part of a pickle that `pick` takes from its nodes.

    Raises:
        NotAllowedError: That part is outside the allowed set. With `trust`, the whole pickle is
            run and returned instead.
    """
    try:
        return _build(pick(_Recorder(io.BytesIO(content)).load()))
    except NotAllowedError:
        if not trust:
            raise
    return _Trusting(io.BytesIO(content)).load()


def _build(value: Any) -> Any:
    if isinstance(value, dict):
        return {_build(key): _build(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(_build, value))
    if not isinstance(value, Node):
        return value
    if value.args is None:
        return _network_class(value)
    package = value.module.partition(".")[0]
    if builder := _BUILDERS.get(("gymnasium" if package == "gym" else package, value.name)):
        return builder(value)
    raise NotAllowedError(str(value))


def _network_class(node: Node) -> type:
    if node.module in _NETWORK_MODULES:
        require(node.module.partition(".")[0], f"A model with {node}")
        kind = vars(importlib.import_module(node.module)).get(node.name)
        if isinstance(kind, type) and issubclass(kind, torch.nn.Module):
            return kind
    raise NotAllowedError(str(node))


def _partial(node: Any) -> Any:
    kind, args, kwargs = _build(node.state[:3])
    return functools.partial(kind, *args, **kwargs)


def _dtype(node: Any) -> np.dtype:
    dtype = np.dtype(str(node.args[0]))
    if dtype.kind not in "biuf":
        raise NotAllowedError(f"a NumPy array of {dtype}")
    return dtype.newbyteorder(node.state[1])


def _array(content: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(buffer=content, dtype=_dtype(dtype)).copy()
    return flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order)


def _array_from_state(node: Any) -> np.ndarray:
    _, shape, dtype, is_fortran, content = node.state
    return _array(content, dtype, shape, "F" if is_fortran else "C")


def _field(node: Node, name: str) -> Any:
    return _build(node.state.get(name))


def _box(node: Node) -> spaces.Box:
    low = _field(node, "low")
    return spaces.Box(low, _field(node, "high"), low.shape, _field(node, "dtype"))


# By package and name, as NumPy and Gym have moved these between modules. Of a space, only what
# defines it is read, which leaves its generator out.
_BUILDERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("collections", "OrderedDict"): lambda node: _build(node.entries),
    ("functools", "partial"): _partial,
    ("numpy", "dtype"): _dtype,
    ("numpy", "scalar"): lambda node: _array(node.args[1], node.args[0], (), "C")[()],
    ("numpy", "_frombuffer"): lambda node: _array(*node.args),
    ("numpy", "_reconstruct"): _array_from_state,
    ("gymnasium", "Box"): _box,
    ("gymnasium", "Dict"): lambda node: spaces.Dict([*_field(node, "spaces").items()]),
    ("gymnasium", "Discrete"): lambda node: spaces.Discrete(
        _field(node, "n"), start=_field(node, "start") or 0
    ),
    ("gymnasium", "MultiBinary"): lambda node: spaces.MultiBinary(_field(node, "n")),
    ("gymnasium", "MultiDiscrete"): lambda node: spaces.MultiDiscrete(
        _field(node, "nvec"), start=_field(node, "start")
    ),
}
