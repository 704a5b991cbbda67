"""The commands, with flags from their functions' signatures, so each default and help exists once.

A command's function is imported only when it is parsed or called.
"""

import argparse
import ast
import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, get_args, get_origin

from allweather.cli import output
from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath

# Python takes objects for these, and the command line their names.
_NAMED = ("task", "policy", "adapter", "eval_adapter", "masks", "layout", "preprocess")


@dataclass(frozen=True)
class Command:
    """A library function as a command. Its signature gives the flags, and its docstring the help.

    Attributes:
        summary: Its line in `allweather --help`.
        show: Prints its result, and may return an exit status.
        positional: The parameters that take no flag, each with its name in the usage line.
        presets: Given the command's words, returns frozen dataclasses whose fields are flags too.
        function: Its place, as module:name, unless it is `allweather.COMMAND`.
    """

    summary: str
    show: Callable[[Any], int | None] = lambda result: None
    positional: Mapping[str, str] = field(default_factory=dict)
    presets: Callable[[Sequence[str]], Mapping[str, Any]] | None = None
    function: str | None = None

    def parse(self, argv: Sequence[str]) -> functools.partial[Any]:
        """Returns the call that a command line stands for. It starts with the command's name."""
        import tyro

        presets = self.presets(argv[1:]) if self.presets else None
        function = pkgutil.resolve_name(self.function or f"allweather:{argv[0]}")
        parameters = dict(inspect.signature(function).parameters)
        doc = inspect.getdoc(function) or ""
        # Beside a task, `**options` take the fields of `EnvOptions`.
        if "task" in parameters and any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            from allweather.envs.external.task import EnvOptions

            parameters |= inspect.signature(EnvOptions).parameters
            doc += "\n\n" + (inspect.getdoc(EnvOptions) or "").partition("\n\n")[2]
        fields: list[Any] = []
        for name, parameter in parameters.items():
            kind = _flag_type(parameter)
            if metavar := self.positional.get(name):
                kind = Annotated[kind, tyro.conf.Positional, tyro.conf.arg(metavar=metavar)]
            if name == "env_kwargs":
                kind = Annotated[kind, tyro.conf.arg(metavar="[KEY=VALUE ...]")]
            if parameter.default is not parameter.empty:
                fields.append((name, kind, parameter.default))
            elif parameter.kind is not parameter.VAR_KEYWORD:
                fields.append((name, kind))
        if presets:
            peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            peek.add_argument("--preset", nargs="?")
            preset = peek.parse_known_args(argv)[0].preset or parameters["preset"].default
            check_choice("preset", preset, presets)
            kind = tyro.conf.OmitArgPrefixes[type(presets[preset])]  # type: ignore[misc]
            fields.append(("settings", kind, presets[preset]))
        flags = dataclasses.make_dataclass(
            "Flags", fields, namespace={"__doc__": doc}, frozen=True, kw_only=True
        )
        prog, summary = f"allweather {argv[0]}", doc.partition("\n\n")[0]
        options = dict(vars(tyro.cli(flags, args=argv[1:], prog=prog, description=summary)))
        settings = _departures(options.pop("settings"), presets[preset], argv) if presets else {}
        if options.get("env_kwargs") is not None:
            options["env_kwargs"] = dict(map(_keyword, options["env_kwargs"]))
        return functools.partial(function, **options | settings)


def _flag_type(parameter: inspect.Parameter) -> Any:
    """Narrows what Python takes to what can be typed."""
    members = get_args(parameter.annotation)
    if parameter.name == "value_range":
        return tuple[float, float] | None
    if parameter.name in _NAMED or parameter.annotation in (StrPath, StrPath | None):
        return str | None if parameter.default is None else str
    if {Sequence, Mapping} & set(map(get_origin, members)):
        return tuple[str, ...] | None if parameter.default is None else tuple[str, ...]
    return parameter.annotation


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


def _adapter_presets(argv: Sequence[str]) -> Mapping[str, Any]:
    from allweather.fitting.recipe import PRESETS

    return PRESETS


def _agent_presets(argv: Sequence[str]) -> Mapping[str, Any]:
    from allweather.agents.registry import agent_names, get_agent

    if argv and not argv[0].startswith("-"):
        return get_agent(argv[0]).presets
    usage = f"allweather train AGENT [OPTIONS], where AGENT is one of: {', '.join(agent_names())}."
    if not {"-h", "--help"} & set(argv):
        raise InputError(f"Name the agent first: {usage}")
    print(f"usage: {usage}\n`allweather train AGENT --help` lists its options.")
    raise SystemExit(0)


COMMANDS = {
    "evaluate": Command(
        "Score a policy under each suite, without and with an adapter",
        output.show_evaluation,
    ),
    "harden": Command(
        "Collect frames, fit an adapter and evaluate it, in one command",
        output.show_hardened,
        presets=_adapter_presets,
    ),
    "collect": Command("Record clean frames and masks for an adapter to learn from"),
    "fit": Command(
        "Train an adapter on collected frames or on clean footage",
        output.show_fit,
        presets=_adapter_presets,
    ),
    "export": Command(
        "Write an adapter as an ONNX file",
        positional={"adapter": "ADAPTER", "out": "OUT.onnx"},
    ),
    "train": Command("Train an agent", positional={"agent": "STR"}, presets=_agent_presets),
    "sweep": Command(
        "Run a grid of jobs from a file, here or on Slurm",
        output.show_jobs,
        positional={"file": "FILE"},
    ),
    "report": Command(
        "Merge runs into one page of tables and learning curves",
        positional={"runs": "DIR..."},
    ),
    "imagine": Command(
        "Draw what a world model expects beside the true frames",
        positional={"run": "RUN"},
    ),
    "probe": Command(
        "Measure what an agent's latents know of the state and of the noise",
        output.show_probe,
        positional={"run": "RUN"},
    ),
    "corrupt": Command(
        "Corrupt a video, an image, a folder or a robot dataset",
        output.show_files,
        positional={"source": "IN", "out": "OUT"},
        function="allweather:corrupt_files",
    ),
    "restore": Command(
        "Repair a video, an image, a folder or a robot dataset",
        output.show_files,
        positional={"source": "IN", "out": "OUT"},
    ),
    "score": Command(
        "Rank faults for a policy, or measure an adapter, on recordings",
        output.show_footage_scores,
        positional={"videos": "IN"},
    ),
    "preview": Command("Draw a suite as a contact sheet or a clip"),
    "doctor": Command(
        "Check rendering, the device and the frame rate",
        output.show_findings,
        function="allweather.workflows.doctor:doctor",
    ),
    "bench": Command(
        "Measure speed and memory beside their baselines",
        output.show_timings,
        function="allweather.workflows.bench.run:bench",
    ),
}
