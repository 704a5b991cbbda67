"""The words that tell a policy its task, on their way from an info to the policy."""

from collections.abc import Mapping
from typing import Any

KEYS = ("task", "prompt", "instruction", "language_instruction", "task_description")
_CARRIED = "allweather.instruction"  # an observation's key, which no policy is shown


def instruction_in(values: Any) -> str | None:
    """Finds the instruction in an observation or in an info."""
    if not isinstance(values, Mapping):
        return None
    return next((str(values[key]) for key in KEYS if isinstance(values.get(key), str)), None)


def carrying(obs: Any, info: Mapping[str, Any]) -> Any:
    """Adds an info's instruction to an observation that is a dict and has none."""
    told = instruction_in(info)
    if told is None or not isinstance(obs, Mapping) or instruction_in(obs) is not None:
        return obs
    return {**obs, _CARRIED: told}


def unpacked(obs: Any) -> tuple[Any, dict[str, str]]:
    """Undoes `carrying`.

    >>> unpacked(carrying({"joints": 0}, {"prompt": "lift"}))
    ({'joints': 0}, {'task': 'lift'})
    """
    if not isinstance(obs, Mapping) or _CARRIED not in obs:
        return obs, {}
    return {key: part for key, part in obs.items() if key != _CARRIED}, {"task": obs[_CARRIED]}
