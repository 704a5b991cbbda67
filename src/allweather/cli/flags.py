"""Flags from a library function's signature, so that each default and help text exists once."""

import argparse
import ast
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import tyro

from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath

_PATHS: dict[Any, Any] = {StrPath: str, StrPath | None: str | None}
# The flags' types for the fields of `EnvOptions`, which take more in Python.
_ENV_FLAGS = {
    "env_kwargs": Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="[KEY=VALUE ...]")],
    "max_steps": int | None,
    "masks": str,
    "cameras": tuple[str, ...] | None,
    "layout": str | None,
    "value_range": tuple[float, float] | None,
}


def parse(
    function: Callable[..., Any],
    argv: Sequence[str],
    types: Mapping[str, Any] | None = None,
    presets: Mapping[str, Any] | None = None,
    *,
    command: str | None = None,
    positional: Mapping[str, str] | None = None,
    env_options: type | None = None,
) -> dict[str, Any]:
    """Parses `argv` into the keyword arguments of `function`.

    Args:
        function: Its parameters become flags, and its docstring their help.
        argv: The words after the command's name.
        types: Narrower types for parameters that take objects in Python, or None to hide one.
        presets: Frozen dataclasses whose fields are flags too, for the function's `**settings`.
        command: The command's name, if it is not the function's.
        positional: The parameters that take no flag, each with its name in the usage line.
        env_options: `EnvOptions`, for a function that takes a user's own environment.
    """
    parameters = inspect.signature(function).parameters
    fields: list[Any] = []
    for name, parameter in parameters.items():
        kind = (types or {}).get(name, _PATHS.get(parameter.annotation, parameter.annotation))
        if kind is not None and parameter.kind is not parameter.VAR_KEYWORD:
            if positional and name in positional:
                kind = Annotated[
                    kind, tyro.conf.Positional, tyro.conf.arg(metavar=positional[name])
                ]
            required = parameter.default is parameter.empty
            fields.append((name, kind) if required else (name, kind, parameter.default))
    if presets:
        preset = _peek("--preset", argv) or parameters["preset"].default
        check_choice("preset", preset, presets)
        kind = tyro.conf.OmitArgPrefixes[type(presets[preset])]  # type: ignore[misc]
        fields.append(("settings", kind, presets[preset]))
    doc = inspect.getdoc(function) or ""
    if env_options:
        fields += [(f.name, _ENV_FLAGS[f.name], f.default) for f in dataclasses.fields(env_options)]
        doc += "\n\n" + (inspect.getdoc(env_options) or "").partition("\n\n")[2]
    flags = dataclasses.make_dataclass(
        "Flags", fields, namespace={"__doc__": doc}, frozen=True, kw_only=True
    )
    prog = f"allweather {command or function.__name__}"
    options = dict(vars(tyro.cli(flags, args=argv, prog=prog, description=doc.split("\n\n")[0])))
    settings = _departures(options.pop("settings"), presets[preset], argv) if presets else {}
    if options.get("env_kwargs") is not None:
        options["env_kwargs"] = dict(map(_keyword, options["env_kwargs"]))
    return options | settings


def _departures(settings: Any, preset: Any, argv: Sequence[str]) -> dict[str, Any]:
    """Returns the settings that were typed, so that the function can tell them from defaults."""
    flags = {word.partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    return {
        name: value
        for name, value in vars(settings).items()
        if value != getattr(preset, name) or {f"__{name}", f"__no_{name}"} & flags
    }


def _keyword(text: str) -> tuple[str, Any]:
    """Reads KEY=VALUE. The value is a Python literal, true or false, or else a string."""
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise InputError(f"--env-kwargs takes KEY=VALUE, as in g=9.8; got {text!r}.")
    try:
        return key, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return key, value


def _peek(flag: str, argv: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", nargs="?")
    return parser.parse_known_args(argv)[0].value
