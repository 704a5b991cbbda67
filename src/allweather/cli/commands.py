"""The table of commands. A command's function is imported only when it is parsed or called."""

from collections.abc import Mapping, Sequence
from typing import Any

from allweather.cli import output
from allweather.cli.flags import Command
from allweather.core.errors import InputError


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
        "Corrupt a video, an image or a folder of them",
        output.show_files,
        positional={"source": "IN", "out": "OUT"},
        function="allweather:corrupt_files",
    ),
    "restore": Command(
        "Repair a video, an image or a folder of them with an adapter",
        output.show_files,
        positional={"source": "IN", "out": "OUT"},
    ),
    "score": Command(
        "Measure how well an adapter repairs footage",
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
