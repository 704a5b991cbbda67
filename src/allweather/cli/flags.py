"""Flags from a library function's signature, so that each default and help text exists once."""

import argparse
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import tyro

from allweather.core.errors import check_choice
from allweather.core.files import StrPath

_PATHS: dict[Any, Any] = {StrPath: str, StrPath | None: str | None}


def parse(
    function: Callable[..., Any],
    argv: Sequence[str],
    types: Mapping[str, Any] | None = None,
    presets: Mapping[str, Any] | None = None,
    *,
    command: str | None = None,
    positional: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Parses `argv` into the keyword arguments of `function`.

    Args:
        function: Its parameters become flags, and its docstring their help.
        argv: The words after the command's name.
        types: Narrower types for parameters that take objects in Python, or None to hide one.
        presets: Frozen dataclasses whose fields are flags too, for the function's `**settings`.
        command: The command's name, if it is not the function's.
        positional: The parameters that take no flag, each with its name in the usage line.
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
    flags = dataclasses.make_dataclass(
        "Flags", fields, namespace={"__doc__": doc}, frozen=True, kw_only=True
    )
    prog = f"allweather {command or function.__name__}"
    options = dict(vars(tyro.cli(flags, args=argv, prog=prog, description=doc.split("\n\n")[0])))
    settings = vars(options.pop("settings")) if presets else {}
    return options | settings


def _peek(flag: str, argv: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", nargs="?")
    return parser.parse_known_args(argv)[0].value
