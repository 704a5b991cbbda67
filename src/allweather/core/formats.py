"""The keys that format 2 of weight files and run configs renamed or added.

They are listed by agent, since a user's agent may have the old names and keeps them.
"""

import re
from collections.abc import Mapping
from typing import Any

FORMAT = 2

_FACTORED = ("belief", "denoised-mdp", "tia", "ifactor")
SETTINGS = {
    "drqv2": {"target_rate": "tau"},
    "svea": {"target_rate": "tau", "encoder_target_rate": "encoder_tau"},
    "tdmpc2": {"target_rate": "tau"},
    "dreamerv3": {"trace_decay": "return_lambda"},
    **{name: {"trace_decay": "return_lambda", "first_deviation": "init_std"} for name in _FACTORED},
}
_ACTOR_CRITIC = {
    "actor.1": "actor.1.layers",
    "critic.heads.0": "critic.heads.0.layers",
    "critic.heads.1": "critic.heads.1.layers",
    "target.heads.0": "critic_target.heads.0.layers",
    "target.heads.1": "critic_target.heads.1.layers",
    "target.trunk": "critic_target.trunk",
}
MODULES = {
    "distill": {"target": "critic_target"},
    "drqv2": _ACTOR_CRITIC,
    "svea": _ACTOR_CRITIC | {"target_encoder": "encoder_target"},
    "tdmpc2": {"target": "critic_target"},
    "dreamerv3": {"filter": "rssm", "proceed": "continue_head"},
    **{name: {"proceed": "continue_head"} for name in _FACTORED},
}


def upgrade_settings(settings: Mapping[str, Any], agent: str | None = None) -> dict[str, Any]:
    """Returns a run's config or a job's options, of either format, in today's keys.

    `agent` is for settings that do not name theirs.

    >>> upgrade_settings({"agent": "drqv2", "target_rate": 0.02})
    {'agent': 'drqv2', 'tau': 0.02}
    """
    new = SETTINGS.get(str(agent or settings.get("agent")), {})
    return {new.get(key, key): value for key, value in settings.items()}


def implied_settings(settings: Mapping[str, Any], agent: str | None) -> dict[str, Any]:
    """Returns what format 1 left unsaid of a network's shape, where today's default is another.

    >>> implied_settings({"deter": [120, 70, 70]}, "denoised-mdp")
    {'posterior_width': 240}
    """
    if agent == "tia":
        return {"seed_relu": True}
    if agent == "denoised-mdp":
        return {"posterior_width": 2 * settings["deter"][0]}
    return {}


def original_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `upgrade_settings`, for a hash that must be the same in both formats."""
    old = {new: key for key, new in SETTINGS.get(str(settings.get("agent")), {}).items()}
    return {old.get(key, key): value for key, value in settings.items()}


def upgrade_tensor_name(name: str, agent: str | None) -> str:
    """Returns today's name of a tensor in a format 1 policy or checkpoint.

    >>> upgrade_tensor_name("net.net.filter.gru.norm.gain", "dreamerv3")
    'net.net.rssm.gru.norm.gain'
    """
    return _renamed(name, MODULES.get(str(agent), {}))


def original_tensor_name(name: str, agent: str | None) -> str:
    """Undoes `upgrade_tensor_name`, for a hash that must be the same in both formats."""
    return _renamed(name, {new: old for old, new in MODULES.get(str(agent), {}).items()})


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    for before, after in modules.items():
        name = re.sub(rf"^((?:net\.)*){re.escape(before)}\.", rf"\g<1>{after}.", name)
    return name
