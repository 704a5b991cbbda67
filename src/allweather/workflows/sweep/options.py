"""The options that a stage takes, and their types. Both come from the commands' own signatures."""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from allweather.agents.registry import get_agent
from allweather.core.errors import InputError, check_choice, unknown
from allweather.envs.external.options import EnvOptions
from allweather.fitting.recipe import Recipe
from allweather.workflows.sweep.jobs import function_of

# The command whose result an option takes. `init` takes its own command's.
TAKES = {
    "policy": "train",
    "run": "train",
    "teacher": "train",
    "data": "collect",
    "adapter": "fit",
    "specialist": "fit",
    "guide": "fit",
}
LABEL_KEYS = {
    "train": ("method",),
    "collect": (),
    "fit": ("adapter_label",),
    "evaluate": ("method", "adapter_label"),
    "probe": ("method", "adapter_label"),
}
_WITHHELD = ("out", "overwrite", "fail_under")
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    type(None): '"none"',
}


def is_reference(value: object) -> bool:
    """Whether a value names a stage, as in "@agents"."""
    return isinstance(value, str) and value.startswith("@")


def read_options(command: str, written: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a job's keys and types, and turns "none" into None where the option takes that."""
    agent = written.get("agent") if command == "train" else None
    if command == "train" and not isinstance(agent, str):
        if agent is None:
            raise missing("agent", written)
        raise _misfit("agent", agent, str)
    kinds, options = _kinds(command, agent), {}
    for key, value in written.items():
        if key in _WITHHELD:
            raise InputError(f"A stage does not take `{key}`. Leave it out.")
        if key not in kinds:
            kind = f"key for {agent}" if agent else "key"
            raise unknown(kind, key, [*kinds, "grid", "variants", "slurm"])
        if value in ("none", "None") and _fits(None, kinds[key]):
            value = None
        elif isinstance(value, str) and kinds[key] == Sequence[str]:
            value = [value]
        if not _fits(value, kinds[key]):
            raise _misfit(key, value, kinds[key])
        options[key] = value
    return options


def missing(key: str, written: Mapping[str, Any]) -> InputError:
    """Builds the error for an option that must be set."""
    near = [other for other in written if "Did you mean" in str(unknown("key", other, [key]))]
    return InputError(
        f"`{key}` is missing." + (f" Is {near[0]!r} meant to be that?" if near else "")
    )


def settings_of(command: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Picks the options that are departures from a preset."""
    own = inspect.signature(function_of(command)).parameters.keys() | _hints(EnvOptions).keys()
    return {key: value for key, value in options.items() if key not in own}


def _kinds(command: str, agent: str | None) -> dict[str, Any]:
    settings: type | None = Recipe if command == "fit" else None
    if agent is not None:
        settings = type(get_agent(agent).presets["default"])
    return _signature(command, settings)


@functools.cache
def _signature(command: str, settings: type | None) -> dict[str, Any]:
    kinds = {
        name: parameter.annotation
        for name, parameter in inspect.signature(function_of(command)).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD and name not in _WITHHELD
    }
    kinds |= _hints(settings) if settings else {}
    # A fit has no environment. Its task only picks among the jobs that it refers to.
    kinds |= {"task": str} if command == "fit" else _hints(EnvOptions)
    return kinds | dict.fromkeys(LABEL_KEYS[command], str)


def _hints(settings: type) -> dict[str, Any]:
    hints = typing.get_type_hints(settings)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings)}


def _fits(value: Any, kind: Any) -> bool:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in inner)
    if origin is Literal:
        return value in inner
    if origin in (tuple, list, Sequence):
        if not isinstance(value, list):
            return False
        if origin is tuple and inner[-1] is not Ellipsis:
            return len(value) == len(inner) and all(map(_fits, value, inner))
        return all(_fits(item, inner[0]) for item in value)
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(_fits(item, inner[1]) for item in value.values())
    return kind is Any or type(value) is kind or (kind is float and type(value) is int)


def _words(kind: Any) -> list[str]:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return list(dict.fromkeys(word for option in inner for word in _words(option)))
    if origin is Literal:
        return [f'"{choice}"' for choice in inner]
    if origin in (tuple, list, Sequence):
        return [f"a list, with each item {' or '.join(_words(inner[0]))}"]
    if origin in (dict, Mapping):
        return ["a table"]
    return [_WORDS[kind]] if kind in _WORDS else []


def _misfit(key: str, value: Any, kind: Any) -> InputError:
    if isinstance(value, str) and typing.get_origin(kind) is Literal:
        check_choice(key, value, typing.get_args(kind))
    several = isinstance(value, list) and value and all(_fits(item, kind) for item in value)
    advice = f" For a job with each value, write grid.{key}." if several else ""
    return InputError(f"{key} must be {' or '.join(_words(kind))}; got {value!r}.{advice}")
