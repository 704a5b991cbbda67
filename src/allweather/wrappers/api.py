"""Telling a Gymnasium environment from its look-alikes, and naming the wrapper that each needs."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from allweather.core.errors import InputError

_SHIMMY = "in a compatibility wrapper from shimmy (pip install shimmy)"
_OLD_API = (
    "follows the old gym API. In Gymnasium, reset(seed=, options=) returns (obs, info), and step "
    "returns (obs, reward, terminated, truncated, info). Change those, or wrap it "
    f"{_SHIMMY}: shimmy.GymV21CompatibilityV0(env=env)."
)
_VECTOR = (
    "is a vector environment, and one gymnasium.Env is needed. Leave out the vector wrappers: a "
    "Stable-Baselines3 frame stack is restored with the policy."
)


def check_env(env: object, what: str) -> gym.Env:
    """Returns `env` if it is one gymnasium.Env. `what` is the subject of the error."""
    if isinstance(env, gym.Env) and _takes_seed(env):
        return env
    raise InputError(f"{what} ({type(env).__name__}) {_diagnosis(env)}")


def check_reset(result: Any, what: str) -> tuple[Any, Any]:
    """Returns the result of `reset` if it is (obs, info). An `info` of None becomes {}."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"{what} {_OLD_API}")
    return result[0], _check_info(result[1], what)


def check_step(result: Any, what: str) -> tuple[Any, Any, Any, Any, Any]:
    """Returns the result of `step` if it has five parts. An `info` of None becomes {}."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise InputError(f"{what} {_OLD_API}")
    obs, reward, terminated, truncated, info = result
    return obs, reward, terminated, truncated, _check_info(info, what)


def _check_info(info: object, what: str) -> dict[str, Any]:
    if info is None or isinstance(info, Mapping):
        return dict(info or {})
    raise InputError(f"{what} must give a dict as its `info`; got {type(info).__name__}.")


def _diagnosis(env: Any) -> str:
    packages = {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
    if isinstance(env, type):
        return f"is a class. Build an instance, as with {env.__name__}()."
    if isinstance(env, gym.Env):
        return _OLD_API
    if "pettingzoo" in packages or hasattr(env, "possible_agents"):
        return (
            "has several agents, as in PettingZoo. Write a gymnasium.Env that plays one of them, "
            "and steps the others itself."
        )
    if hasattr(env, "num_envs"):
        return _VECTOR
    if "dm_env" in packages or hasattr(env, "time_step_spec"):
        return f"is a dm_env. Wrap it {_SHIMMY}: shimmy.DmControlCompatibilityV0(env)."
    if "gym" in packages:
        version = 26 if _takes_seed(env) else 21
        return (
            f"is from the old gym package. Wrap it {_SHIMMY}: "
            f"shimmy.GymV{version}CompatibilityV0(env=env)."
        )
    if "robosuite" in packages:
        return "is robosuite's own kind. Wrap it in robosuite.wrappers.GymWrapper."
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        return "is not a gymnasium.Env. Build one, as with gymnasium.make."
    if _takes_seed(env):
        return "is not a gymnasium.Env. Derive its class from that."
    return _OLD_API


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)
