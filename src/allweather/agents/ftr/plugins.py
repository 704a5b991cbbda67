"""Users' segmenters and labellers, by name. A policy file holds only the name."""

import inspect
from collections.abc import Callable
from importlib import metadata
from typing import Any

from allweather.core.errors import InputError
from allweather.core.imports import callable_name, import_object, is_import, wrap_user_errors

ENTRY_POINTS = "allweather.segmenters"
SHIPPED = {"segmenter": ("sam2", "colour"), "labeller": ("oracle", "none")}

_REGISTERED: dict[tuple[str, str], Callable[..., Any]] = {}


def register_segmenter(name: str, segmenter: Callable[..., Any]) -> None:
    """Names a segmenter, so that `train ftr` takes it, and the policies that use it load.

    Args:
        name: What `segmenter` calls it, and what such a policy's file holds.
        segmenter: Maps an (H, W, 3) uint8 frame to (N, H, W) bool masks. It may have a method
            `track(frame, masks)`, which returns a callable from each later frame to the (H, W)
            union of those masks. Otherwise segments are followed by their colour.
    """
    if name in SHIPPED["segmenter"] or not callable(segmenter):
        raise InputError(f"Give a new name and a callable; got {name!r} and {segmenter!r}.")
    _REGISTERED["segmenter", name] = segmenter


def name_of(role: str, source: Any) -> str:
    """Returns a name as it is, and registers a callable under `module:name`."""
    if isinstance(source, str):
        return source
    if not callable(source):
        raise InputError(f"The {role} is a name or a callable; got {source!r}.")
    is_named = inspect.isfunction(source) and source.__name__ != "<lambda>"
    if role == "segmenter" and not is_named:  # a policy could be loaded with another of that name
        raise InputError(
            f"{source!r} has no name of its own. Give it one with "
            "allweather.agents.ftr.register_segmenter, and pass that."
        )
    _REGISTERED[role, callable_name(source)] = source
    return callable_name(source)


def find(role: str, name: str, trusted: bool) -> Callable[..., Any]:
    """Returns a user's callable. Only a name that the user typed is `trusted` to be imported."""
    if (role, name) in _REGISTERED:
        return _REGISTERED[role, name]
    if trusted and is_import(name):
        return _REGISTERED.setdefault((role, name), import_object(name, role))
    for offered in metadata.entry_points(group=ENTRY_POINTS) if role == "segmenter" else ():
        if name in (offered.name, offered.value):
            with wrap_user_errors(f"Loading the segmenter {name}"):
                return offered.load()
    if trusted:
        raise InputError(
            f"Unknown {role} {name!r}. Give {', '.join(SHIPPED[role])} or module:function."
        )
    raise InputError(
        f"This policy needs the segmenter {name!r}, and a file may not import code. First call "
        f"allweather.agents.ftr.register_segmenter({name!r}, ...), or offer it as an entry point "
        f"in the group {ENTRY_POINTS}."
    )
