"""`allweather train AGENT`."""

from collections.abc import Sequence

import tyro

from allweather.agents.registry import agent_names, get_agent
from allweather.cli.flags import parse
from allweather.core.errors import InputError
from allweather.envs.external.options import EnvOptions
from allweather.workflows.train import train


def run(argv: Sequence[str]) -> None:
    if not argv or argv[0].startswith("-"):
        names = ", ".join(agent_names())
        usage = f"allweather train AGENT [OPTIONS], where AGENT is one of: {names}."
        if not {"-h", "--help"} & set(argv):
            raise InputError(f"Name the agent first: {usage}")
        print(f"usage: {usage}\n`allweather train AGENT --help` lists its options.")
        return
    presets = get_agent(argv[0]).presets
    types = {"agent": tyro.conf.Positional[str], "task": str, "adapter": str | None}
    train(**parse(train, argv, types, presets, env_options=EnvOptions))
