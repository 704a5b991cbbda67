"""Flags from a library function's signature, so that each default and help text exists once."""

import argparse
import ast
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath

# Python takes objects for these, and the command line their names.
_NAMED = ("task", "policy", "adapter")
_PATHS: dict[Any, Any] = {StrPath: str, StrPath | None: str | None}
_Words = tuple[str, ...] | None


def parse(
    function: Callable[..., Any],
    argv: Sequence[str],
    positional: Mapping[str, str],
    types: Mapping[str, Any],
    presets: Mapping[str, Any] | None,
    has_env_options: bool,
) -> dict[str, Any]:
    """Parses a command's name and words into keyword arguments. `Command` describes the rest."""
    import tyro

    parameters = inspect.signature(function).parameters
    fields: list[Any] = []
    for name, parameter in parameters.items():
        kind = types.get(name) or _flag_type(parameter)
        if name in positional:
            kind = Annotated[kind, tyro.conf.Positional, tyro.conf.arg(metavar=positional[name])]
        if parameter.default is not parameter.empty:
            fields.append((name, kind, parameter.default))
        elif parameter.kind is not parameter.VAR_KEYWORD:
            fields.append((name, kind))
    if presets:
        preset = _peek("--preset", argv) or parameters["preset"].default
        check_choice("preset", preset, presets)
        kind = tyro.conf.OmitArgPrefixes[type(presets[preset])]  # type: ignore[misc]
        fields.append(("settings", kind, presets[preset]))
    doc = inspect.getdoc(function) or ""
    if has_env_options:
        from allweather.envs.external.options import EnvOptions

        kinds = {
            "env_kwargs": Annotated[_Words, tyro.conf.arg(metavar="[KEY=VALUE ...]")],
            "max_steps": int | None,
            "masks": str,
            "cameras": _Words,
            "layout": str | None,
            "value_range": tuple[float, float] | None,
        }
        fields += [(f.name, kinds[f.name], f.default) for f in dataclasses.fields(EnvOptions)]
        doc += "\n\n" + (inspect.getdoc(EnvOptions) or "").partition("\n\n")[2]
    flags = dataclasses.make_dataclass(
        "Flags", fields, namespace={"__doc__": doc}, frozen=True, kw_only=True
    )
    summary = doc.partition("\n\n")[0]
    parsed = tyro.cli(flags, args=argv[1:], prog=f"allweather {argv[0]}", description=summary)
    options = dict(vars(parsed))
    settings = _departures(options.pop("settings"), presets[preset], argv) if presets else {}
    if options.get("env_kwargs") is not None:
        options["env_kwargs"] = dict(map(_keyword, options["env_kwargs"]))
    return options | settings


def _flag_type(parameter: inspect.Parameter) -> Any:
    if parameter.name in _NAMED:
        return str | None if parameter.default is None else str
    return _PATHS.get(parameter.annotation, parameter.annotation)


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
