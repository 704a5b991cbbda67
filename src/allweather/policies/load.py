"""`load_policy`, and the check that a policy suits a task."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from allweather.agents.registry import AGENTS
from allweather.core.devices import pick_device
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.weights import SHIPPED, Weights
from allweather.envs.tasks import make_state_env, task_name
from allweather.policies.callables import import_policy, wrap_callable
from allweather.rollout.policy import Policy, RandomPolicy

PolicySource = StrPath | Policy | Callable[..., Any]


def load_policy(source: PolicySource, task: str | None = None, device: str = "cpu") -> Policy:
    """Loads a policy, which has `reset()` and `act(obs)`.

    Args:
        source: "reference" for the task's shipped policy; "random"; a run folder or its
            `policy.safetensors`; or your own function from observation to action, or class or
            object with `reset` and `act`, given as itself or as "module:name".
        task: Needed by "reference" and "random". A policy made for another task is refused.
        device: auto, cpu, cuda or cuda:N.

    >>> policy = load_policy("reference", task="walker-walk")
    >>> policy.spec.scene, policy.spec.size
    ('foreground', (84, 84))
    """
    task = None if task is None else task_name(task)
    if isinstance(source, str) and source in ("reference", "random"):
        if task is None:
            raise InputError(f"Name the task too: load_policy({source!r}, task='walker-walk').")
        if source == "random":
            return RandomPolicy(make_state_env(task).action_space)
        policy = _from_file(_reference(task), source, device)
    elif not isinstance(source, str | os.PathLike):
        policy = wrap_callable(source)
    elif Path(source).exists():
        policy = _from_file(_policy_file(Path(source)), str(source), device)
    elif re.fullmatch(r"[\w.]+:\w+", str(source)):
        policy = import_policy(str(source))
    else:
        raise InputError(
            f"There is no policy {str(source)!r}. Give reference, random, module:name, or the "
            "path of a run folder or of a policy file."
        )
    made_for = policy.spec.task and task_name(policy.spec.task)
    if task and made_for and made_for != task:
        raise InputError(
            f"The policy {policy.name} was made for {made_for}, not {task}. Use the task "
            f"{made_for}, or train one with `allweather train distill --task {task}`."
        )
    return policy


def _reference(task: str) -> Path:
    shipped = {path.stem: path for path in sorted((SHIPPED / "policies").glob("*.safetensors"))}
    if task not in shipped:
        raise InputError(
            f"No reference policy ships for {task}; there is one for {', '.join(shipped)}. "
            f"Train one with `allweather train distill --task {task} --out DIR`."
        )
    return shipped[task]


def _policy_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    if not (path / "policy.safetensors").exists():
        raise InputError(
            f"{path} holds no policy.safetensors. If its training was stopped, repeat the command."
        )
    return path / "policy.safetensors"


def _from_file(path: Path, name: str, device: str) -> Policy:
    weights = Weights.load(path, "policy")
    with weights.trusting_config():
        policy = AGENTS[weights.config["agent"]].load(weights, pick_device(device))
    policy.name, policy.hash = name, weights.hash
    policy.training_seed = weights.provenance.get("seed")
    return policy
