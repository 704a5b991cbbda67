"""The table of commands. A command's function is imported only when it is parsed or called."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from allweather.cli import flags, output
from allweather.core.errors import InputError


@dataclass(frozen=True)
class Command:
    """A library function as a command. Its signature gives the flags, and its docstring the help.

    Attributes:
        function: Its place, as module:name.
        summary: Its line in `allweather --help`.
        show: Prints its result, and may return an exit status.
        positional: The parameters that take no flag, each with its name in the usage line.
        types: The flags' types for parameters that take more in Python.
        presets: Given the command's words, returns frozen dataclasses whose fields are flags too.
        has_env_options: Whether it takes a user's environment, and so the fields of `EnvOptions`.
    """

    function: str
    summary: str
    show: Callable[[Any], int | None] | None = None
    positional: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, Any] = field(default_factory=dict)
    presets: Callable[[Sequence[str]], Mapping[str, Any]] | None = None
    has_env_options: bool = False

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        """Returns the function's keyword arguments. `argv` starts with the command's name."""
        presets = self.presets(argv[1:]) if self.presets else None
        function = pkgutil.resolve_name(self.function)
        return flags.parse(
            function, argv, self.positional, self.types, presets, self.has_env_options
        )

    def run(self, options: Mapping[str, Any]) -> int:
        """Calls the function, prints its result, and returns the exit status."""
        result = pkgutil.resolve_name(self.function)(**options)
        status = self.show(result) if self.show else None
        return status or 0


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
        "allweather:evaluate",
        "Score a policy under each suite, without and with an adapter",
        output.show_evaluation,
        has_env_options=True,
    ),
    "harden": Command(
        "allweather:harden",
        "Collect frames, fit an adapter and evaluate it, in one command",
        output.show_hardened,
        presets=_adapter_presets,
        has_env_options=True,
    ),
    "collect": Command(
        "allweather:collect",
        "Record clean frames and masks for an adapter to learn from",
        has_env_options=True,
    ),
    "fit": Command(
        "allweather:fit",
        "Train an adapter on collected frames or on clean footage",
        output.show_fit,
        types={"data": tuple[str, ...] | None},
        presets=_adapter_presets,
    ),
    "export": Command(
        "allweather:export",
        "Write an adapter as an ONNX file",
        positional={"adapter": "ADAPTER", "out": "OUT.onnx"},
    ),
    "train": Command(
        "allweather:train",
        "Train an agent",
        positional={"agent": "STR"},
        presets=_agent_presets,
        has_env_options=True,
    ),
    "sweep": Command(
        "allweather:sweep",
        "Run a grid of jobs from a file, here or on Slurm",
        output.show_jobs,
        positional={"file": "FILE"},
    ),
    "report": Command(
        "allweather:report",
        "Merge runs into one page of tables and learning curves",
        positional={"runs": "DIR..."},
        types={"runs": tuple[str, ...]},
    ),
    "imagine": Command(
        "allweather:imagine",
        "Draw what a world model expects beside the true frames",
        positional={"run": "RUN"},
        has_env_options=True,
    ),
    "probe": Command(
        "allweather:probe",
        "Measure what an agent's latents know of the state and of the noise",
        output.show_probe,
        positional={"run": "RUN"},
        has_env_options=True,
    ),
    "corrupt": Command(
        "allweather:corrupt_files",
        "Corrupt a video, an image or a folder of them",
        output.show_files,
        positional={"source": "IN", "out": "OUT"},
    ),
    "restore": Command(
        "allweather:restore",
        "Repair a video, an image or a folder of them with an adapter",
        output.show_files,
        positional={"source": "IN", "out": "OUT"},
    ),
    "score": Command(
        "allweather:score",
        "Measure how well an adapter repairs footage",
        output.show_footage_scores,
        positional={"videos": "IN"},
    ),
    "preview": Command(
        "allweather:preview", "Draw a suite as a contact sheet or a clip", has_env_options=True
    ),
    "doctor": Command(
        "allweather.workflows.doctor:doctor",
        "Check rendering, the device and the frame rate",
        output.show_findings,
    ),
    "bench": Command(
        "allweather.workflows.bench.run:bench",
        "Measure speed and memory beside their baselines",
        output.show_timings,
    ),
}
