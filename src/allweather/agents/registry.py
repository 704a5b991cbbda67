"""The agents by name."""

import dataclasses
import functools
import pkgutil
import re
from collections.abc import Mapping
from importlib import metadata

from allweather.agents.base import Agent
from allweather.agents.pixel import PixelLearner, pixel_agent
from allweather.agents.schedule import Schedule
from allweather.core.errors import InputError, unknown
from allweather.core.fingerprint import partial_hash
from allweather.core.imports import wrap_user_errors

ENTRY_POINTS = "allweather.agents"

# A shipped agent is imported when it is asked for.
AGENTS: dict[str, Agent | str] = {
    "distill": "allweather.agents.distill:DISTILL",
    "dreamerv3": "allweather.agents.dreamerv3:DREAMERV3",
    "drqv2": "allweather.agents.drqv2:DRQV2",
    "svea": "allweather.agents.svea:SVEA",
    "tdmpc2": "allweather.agents.tdmpc2:TDMPC2",
    "sac": "allweather.agents.baselines.drq:SAC",
    "drq": "allweather.agents.baselines.drq:DRQ",
    "soda": "allweather.agents.baselines.soda:SODA",
    "pad": "allweather.agents.baselines.pad:PAD",
    "srm": "allweather.agents.baselines.srm:SRM",
    "sgqn": "allweather.agents.baselines.sgqn:SGQN",
    "simgrl": "allweather.agents.baselines.simgrl:SIMGRL",
    "smg": "allweather.agents.baselines.smg:SMG",
    "q2": "allweather.agents.baselines.q2:Q2",
    "ftr": "allweather.agents.ftr:FTR",
    "belief": "allweather.agents.factored.belief:BELIEF",
    "denoised-mdp": "allweather.agents.factored.denoised:DENOISED_MDP",
    "tia": "allweather.agents.factored.tia:TIA",
    "ifactor": "allweather.agents.factored.ifactor:IFACTOR",
}
SHIPPED = tuple(AGENTS)


def register_agent(name: str, learner: type[PixelLearner], presets: Mapping[str, Schedule]) -> None:
    """Adds an agent, which `train` and `load_policy` then know. A second call replaces it.

    Args:
        name: Lower-case letters, digits and hyphens.
        learner: A subclass of `allweather.agents.PixelLearner`.
        presets: Instances of `allweather.agents.Schedule` or of a subclass, with a "default".
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9-]*", name) or name in SHIPPED:
        raise InputError(
            f"An agent's name is lower-case letters, digits and hyphens, and none of "
            f"{', '.join(sorted(SHIPPED))}; got {name!r}."
        )
    if not (isinstance(learner, type) and issubclass(learner, PixelLearner)):
        raise InputError(f"`learner` must be a subclass of PixelLearner; got {learner!r}.")
    named = isinstance(presets, Mapping) and "default" in presets
    if not named or not all(isinstance(preset, Schedule) for preset in presets.values()):
        raise InputError('`presets` maps names to Schedules, as in {"default": Schedule()}.')
    # It is hashed once, when its module is whole and before it has run.
    code = functools.cache(lambda: partial_hash(learner, type(presets["default"])))
    AGENTS[name] = dataclasses.replace(pixel_agent(learner, dict(presets)), code=code)


def agent_names() -> list[str]:
    """Lists the registered agents, and those that installed packages offer."""
    return list(dict.fromkeys([*AGENTS, *metadata.entry_points(group=ENTRY_POINTS).names]))


def get_agent(name: str) -> Agent:
    """Looks an agent up. An unknown name lists the nearest ones."""
    if name not in AGENTS:
        for offered in metadata.entry_points(group=ENTRY_POINTS, name=name):
            with wrap_user_errors(f"Loading the agent {name}"):
                offered.load()
    if name not in AGENTS:
        error = unknown("agent", name, agent_names())
        raise InputError(
            f"{error} For one of your own, import the module that registers it. For the command "
            f'line and sweeps, install it with an entry point in "{ENTRY_POINTS}".'
        )
    agent = AGENTS[name]
    return pkgutil.resolve_name(agent) if isinstance(agent, str) else agent
