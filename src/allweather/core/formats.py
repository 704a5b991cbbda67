"""The keys that format 2 of weight files and run configs renamed, and their names in format 1.

They are listed by agent, since a user's agent may have the old names and keeps them.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

FORMAT = 2


class Renames(NamedTuple):
    """From old names to new: of settings, and of modules, whose tensors' names start with them."""

    settings: Mapping[str, str] = {}
    modules: Mapping[str, str] = {}


_ACTOR_CRITIC = {
    "actor.1": "actor.1.layers",
    "critic.heads.0": "critic.heads.0.layers",
    "critic.heads.1": "critic.heads.1.layers",
    "target.heads.0": "critic_target.heads.0.layers",
    "target.heads.1": "critic_target.heads.1.layers",
    "target.trunk": "critic_target.trunk",
}
_FACTORED = Renames(
    {"trace_decay": "return_lambda", "first_deviation": "init_std"}, {"proceed": "continue_head"}
)
RENAMES = {
    "distill": Renames(modules={"target": "critic_target"}),
    "drqv2": Renames({"target_rate": "tau"}, _ACTOR_CRITIC),
    "svea": Renames(
        {"target_rate": "tau", "encoder_target_rate": "encoder_tau"},
        _ACTOR_CRITIC | {"target_encoder": "encoder_target"},
    ),
    "tdmpc2": Renames({"target_rate": "tau"}, {"target": "critic_target"}),
    "dreamerv3": Renames(
        {"trace_decay": "return_lambda"}, {"filter": "rssm", "proceed": "continue_head"}
    ),
    **dict.fromkeys(["belief", "denoised-mdp", "tia", "ifactor"], _FACTORED),
}


def upgrade_settings(settings: Mapping[str, Any], agent: str | None = None) -> dict[str, Any]:
    """Returns a run's config or a job's options, of either format, in today's keys.

    `agent` is for settings that do not name theirs.

    >>> upgrade_settings({"agent": "drqv2", "target_rate": 0.02})
    {'agent': 'drqv2', 'tau': 0.02}
    """
    new = _renames(agent or settings.get("agent")).settings
    return {new.get(key, key): value for key, value in settings.items()}


def original_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `upgrade_settings`, for a hash that must be the same in both formats."""
    old = {new: key for key, new in _renames(settings.get("agent")).settings.items()}
    return {old.get(key, key): value for key, value in settings.items()}


def upgrade_tensor_name(name: str, agent: str | None) -> str:
    """Returns today's name of a tensor in a format 1 policy or checkpoint.

    >>> upgrade_tensor_name("net.net.filter.gru.norm.gain", "dreamerv3")
    'net.net.rssm.gru.norm.gain'
    """
    for old, new in _renames(agent).modules.items():
        name = re.sub(rf"^((?:net\.)*){re.escape(old)}\.", rf"\g<1>{new}.", name)
    return name


def _renames(agent: object) -> Renames:
    return RENAMES.get(str(agent), Renames())
