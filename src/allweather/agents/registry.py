"""The agents by name."""

from allweather.agents.base import Agent
from allweather.agents.distill import DISTILL
from allweather.core.errors import check_choice

AGENTS: dict[str, Agent] = {"distill": DISTILL}


def get_agent(name: str) -> Agent:
    """Looks an agent up. An unknown name lists the nearest ones."""
    check_choice("agent", name, AGENTS)
    return AGENTS[name]
