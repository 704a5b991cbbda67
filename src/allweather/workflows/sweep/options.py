"""The options that a stage takes, and their types. Both come from the commands' own signatures."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from allweather.agents.registry import get_agent
from allweather.core.bounds import check_value
from allweather.core.errors import InputError, unknown
from allweather.envs.external.task import EnvOptions
from allweather.fitting.recipe import Recipe
from allweather.workflows.sweep.file import STAGE_KEYS
from allweather.workflows.sweep.jobs import COMMANDS, workflow

_RESERVED = ("out", "overwrite", "fail_under")
_TOML_TYPES = (bool, int, float, str, NoneType, tuple, list, dict, Sequence, Mapping, Literal)


def read_options(command: str, written: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a job's keys, types and bounds, and turns "none" into None where that is taken."""
    agent = None
    settings: type | None = Recipe if command == "fit" else None
    if command == "train":
        if "agent" not in written:
            typos = difflib.get_close_matches("agent", written, cutoff=0.55)
            question = f" Is {typos[0]!r} meant to be that?" if typos else ""
            raise InputError(f"`agent` is missing.{question}")
        agent = _read_value("agent", written["agent"], str)
        settings = type(get_agent(agent).presets["default"])
    hints = _hints(command, settings)
    for key in written:
        if key in _RESERVED:
            raise InputError(f"A stage does not take `{key}`. Leave it out.")
        if key not in hints:
            kind = f"key for {agent}" if agent else "key"
            raise unknown(kind, key, [*hints, *STAGE_KEYS])
    return {key: _read_value(key, value, hints[key]) for key, value in written.items()}


def _read_value(key: str, value: Any, hint: Any) -> Any:
    if value in ("none", "None") and _fits(None, hint):
        return None
    if isinstance(value, str) and hint == Sequence[str]:
        return [value]
    try:
        check_value(key, value, hint)
    except InputError as error:
        if isinstance(value, list) and value and all(_fits(item, hint) for item in value):
            raise InputError(f"{error} For a job with each value, write grid.{key}.") from None
        if NoneType in get_args(hint):
            raise InputError(f'{error} For None, write "none".') from None
        raise
    return value


def _fits(value: Any, hint: Any) -> bool:
    try:
        check_value("", value, hint)
    except InputError:
        return False
    return True


@functools.cache
def _hints(command: str, settings: type | None) -> dict[str, Any]:
    hints = {
        name: parameter.annotation
        for name, parameter in inspect.signature(workflow(command).resolve).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD and name not in _RESERVED
    }
    if settings:
        hints |= _field_hints(settings)
    # A fit has no environment. Its task only picks among the jobs that it refers to.
    hints |= {"task": str} if command == "fit" else _field_hints(EnvOptions)
    hints |= dict.fromkeys(COMMANDS[command].label_keys, str)
    return {name: _toml_hint(hint) for name, hint in hints.items()}


def _field_hints(settings: type) -> dict[str, Any]:
    hints = get_type_hints(settings, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings)}


def _toml_hint(hint: Any) -> Any:
    """Drops the alternatives of a type that a file cannot give, such as a function."""
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        kept = [arg for arg in args if (get_origin(arg) or arg) in (*_TOML_TYPES, Annotated)]
        return Union[tuple(map(_toml_hint, kept or args))]  # noqa: UP007
    if origin in (list, Sequence):
        return Sequence[_toml_hint(args[0])]  # type: ignore[misc]
    return hint
