"""Checking settings: their names against a preset, and their values against bounds.

Bounds stand beside a setting's type, as in `Annotated[int, Interval(ge=1, le=64)]`, and pydantic
checks them. A setting that states none, and is no `Literal`, is left alone.
"""

import dataclasses
import functools
import inspect
import logging
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import pydantic
from annotated_types import BaseMetadata, Ge, GroupedMetadata, Interval

from allweather.core.errors import InputError, check_choice, unknown

log = logging.getLogger(__name__)

P = ParamSpec("P")
Result = TypeVar("Result")

Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Interval(ge=0, le=1)]
Minutes = Annotated[float, Interval(ge=0.001, le=100_000)]

_CONFIG = pydantic.ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
_KINDS = {"boolean": "true or false", "string": "text", "object": "a table"}


def check_value(name: str, value: Any, hint: Any) -> Any:
    """Returns `value` if it suits `hint`, with lists as tuples and NumPy's numbers as Python's.

    >>> check_value("widths", [8, 0], tuple[Count, ...])
    Traceback (most recent call last):
    allweather.core.errors.InputError: widths must be a list, each a whole number of at least 1; \
got [8, 0].
    """
    validator, plain = _validator(hint), _plain(value)
    try:
        validator.validate_python(plain)
    except pydantic.ValidationError:
        schema = validator.json_schema()
        choices = [name for one in schema.get("anyOf", [schema]) for name in one.get("enum", ())]
        if choices:
            raise unknown(name.replace("_", " "), value, map(str, choices)) from None
        raise InputError(f"{name} must be {_expected(schema)}; got {value!r}.") from None
    return plain


def check_fields(settings: Any) -> None:
    """Checks a frozen dataclass's bounded fields. Call it from `__post_init__`."""
    owner: Any = type(settings)
    hints = _bounded_hints(owner)
    for field in dataclasses.fields(settings):
        if field.name in hints:
            value = check_value(field.name, getattr(settings, field.name), hints[field.name])
            object.__setattr__(settings, field.name, value)


def checked(function: Callable[P, Result]) -> Callable[P, Result]:
    """Makes a function check its bounded arguments."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checking(*args: P.args, **kwargs: P.kwargs) -> Result:
        call = signature.bind(*args, **kwargs)
        for name, hint in _bounded_hints(function).items():
            if name in call.arguments:
                call.arguments[name] = check_value(name, call.arguments[name], hint)
        return function(*call.args, **call.kwargs)

    return checking


def resolve_preset(presets: Mapping[str, Any], name: str, changes: Mapping[str, Any]) -> Any:
    """Returns a preset's frozen dataclass with `changes` made."""
    check_choice("preset", name, presets)
    preset = presets[name]
    for key in changes:
        check_choice("setting", key, vars(preset))
    return dataclasses.replace(preset, **changes)


def log_departures(name: str, preset: Any, settings: Any) -> None:
    """Says where `settings` differ from the preset of that name."""
    departures = [f"{k}={v}" for k, v in vars(settings).items() if v != getattr(preset, k)]
    if departures:
        log.info("Preset %s, except %s.", name, ", ".join(departures))


@functools.cache
def _validator(hint: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(hint, config=_CONFIG)


@functools.cache
def _bounded_hints(owner: Any) -> dict[str, Any]:
    try:
        hints = get_type_hints(owner, include_extras=True)
    except NameError:  # a user's annotation may name what only a type checker imports
        hints = {field.name: field.type for field in dataclasses.fields(owner)}
    return {name: hint for name, hint in hints.items() if _is_bounded(hint)}


def _is_bounded(hint: Any) -> bool:
    is_bound = isinstance(hint, BaseMetadata | GroupedMetadata) and not get_origin(hint)
    return is_bound or get_origin(hint) is Literal or any(map(_is_bounded, get_args(hint)))


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _expected(schema: Mapping[str, Any]) -> str:
    """Puts a JSON schema into words."""
    if "anyOf" in schema:
        return " or ".join(_expected(one) for one in schema["anyOf"] if one.get("type") != "null")
    kind = schema.get("type", "")
    if kind == "array":
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        length = f" of {least} to {most}" if most else f" of at least {least}" if least else ""
        length = f" of {least}" if least == most else length
        item = schema.get("items") or schema.get("prefixItems", [{}])[0]
        return f"a list{length}, each {_expected(item)}"
    low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
    high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
    if kind == "integer":
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}"
        return f"a whole number{bounds if low > -math.inf else ''}"
    if kind == "number":
        left, right = "[" if "minimum" in schema else "(", "]" if "maximum" in schema else ")"
        bounds = f" in {left}{low:g}, {high:g}{right}"
        return f"a number{'' if high == -low == math.inf else bounds}"
    return _KINDS.get(kind, "of another type")
