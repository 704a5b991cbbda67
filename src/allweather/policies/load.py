"""`load_policy`, and the check that a policy suits a task."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Interval
from pydantic import TypeAdapter

from allweather.agents.registry import get_agent
from allweather.compute.devices import pick_device
from allweather.compute.weights import Weights, shipped_files, weights_file
from allweather.core.bounds import Count
from allweather.core.errors import InputError, check_int
from allweather.core.files import StrPath
from allweather.core.fingerprint import partial_hash, source_hash
from allweather.core.imports import import_object, is_import
from allweather.envs.make import TaskSource, find_task, is_variant, task_name
from allweather.envs.mujoco import gl
from allweather.envs.registry import base_name
from allweather.envs.task import EnvConfig, Task, frame_size
from allweather.policies.calling import CallOptions
from allweather.policies.lerobot import Checkpoint, checkpoint_hash, find_checkpoint
from allweather.policies.memory import reachable
from allweather.policies.openpi import SCHEMES, Server
from allweather.policies.sb3 import load_sb3
from allweather.policies.user import wrap_callable
from allweather.rollout.interface import Interface, InterfacedPolicy
from allweather.rollout.policy import Policy, RandomPolicy

PolicySource = StrPath | Policy | Callable[..., Any]

TIMEOUT = 60.0

Seconds = Annotated[float, Interval(ge=0.01, le=86_400)]


def load_policy(
    source: PolicySource,
    task: TaskSource | None = None,
    device: str = "cpu",
    vecnormalize: StrPath | None = None,
    *,
    trust: bool = False,
    stochastic: bool = False,
    chunk: Count | None = None,
    instruction: str | None = None,
    timeout: Seconds = TIMEOUT,
) -> Policy:
    """Loads a policy, which has `reset()` and `act(obs)`.

    Args:
        source: "reference" for the task's shipped policy; "random"; a run folder or its
            `policy.safetensors`; a Stable-Baselines3 model or its zip; a LeRobot checkpoint's
            folder; "ws://HOST:PORT" for an openpi server; or your own function from observation to
            action, or class or object with `reset` and one of `act`, `select_action` and `infer`,
            given as itself or as "module:name".
        task: Needed by "reference" and "random". A policy made for another task is refused.
        device: auto, cpu, cuda or cuda:N.
        vecnormalize: The file from `VecNormalize.save` that goes with a Stable-Baselines3 policy.
        trust: Lets a Stable-Baselines3 file build objects outside the allowed set, such as a
            features extractor of your own, and a LeRobot checkpoint import code that it names.
            That can run any code.
        stochastic: Samples a Stable-Baselines3 policy's actions, as `deterministic=False` does.
        chunk: How many actions of each chunk are used before the policy is asked again. The
            default is all, or a checkpoint's `n_action_steps`.
        instruction: What the policy is told to do, in place of the observation's or the info's.
        timeout: The seconds that a server may take to answer.

    >>> policy = load_policy("reference", task="walker-walk")
    >>> policy.spec.scene, policy.spec.size
    ('foreground', (84, 84))
    """
    options = CallOptions(None if chunk is None else check_int("chunk", chunk, 1), instruction)
    name = None if task is None else task_name(task)
    path = Path(str(source)) if isinstance(source, str | os.PathLike) else None
    # No file is unpickled that was not named as a zip.
    is_zip = path and path.suffix.lower() == ".zip" and path.is_file()
    sb3 = sys.modules.get("stable_baselines3.common.base_class")  # whoever holds a model has it
    if is_zip or (sb3 and isinstance(source, sb3.BaseAlgorithm)):
        title = str(source) if path else type(source).__name__
        options.refuse(title)
        statistics = None if vecnormalize is None else Path(vecnormalize)
        policy = load_sb3(
            path or source,
            title,
            statistics,
            pick_device(device),
            trust=trust,
            stochastic=stochastic,
        )
        policy.code = source_hash(reachable(policy, into_libraries=True))
        return policy
    if path and path.suffix.lower() == ".zip":
        raise InputError(f"There is no policy file {path}. Check its path.")
    if stochastic:
        raise InputError("`stochastic` goes with a Stable-Baselines3 policy, and no other.")
    if vecnormalize is not None:
        raise InputError("`vecnormalize` goes with a Stable-Baselines3 zip, and no other policy.")
    if isinstance(source, str) and source in ("reference", "random"):
        if task is None or name is None:
            raise InputError(f"Name the task too: load_policy({source!r}, task='walker-walk').")
        options.refuse(source)
        if source == "random":
            return RandomPolicy(find_task(task).action_space)
        policy = _from_file(_reference(base_name(name)), source, device)
    elif path is None:
        policy = wrap_callable(source, options=options)
    elif str(source).startswith(SCHEMES):
        server = Server(str(source), timeout)
        policy = wrap_callable(server, str(source), options)
        policy.code = partial_hash(source, server.metadata, vars(options))
    elif folder := find_checkpoint(path):
        checkpoint = Checkpoint(folder, pick_device(device), chunk, trust)
        policy = wrap_callable(checkpoint, str(source), CallOptions(instruction=instruction))
        policy.hash = checkpoint_hash(folder, chunk, instruction)
    elif path.exists():
        options.refuse(str(source))
        policy = _from_file(weights_file(path, "policy"), str(source), device)
    elif is_import(str(source)):
        gl.prepare()
        policy = wrap_callable(import_object(str(source), "policy"), str(source), options)
    else:
        raise InputError(
            f"There is no policy {str(source)!r}. Give reference, random, module:name, "
            "ws://HOST:PORT, or the path of a run folder, a policy file, a LeRobot checkpoint or a "
            "Stable-Baselines3 zip."
        )
    # Another camera or fewer distractors are fair tests.
    if task and (made_for := policy.spec.task) and not is_variant(task, made_for):
        raise InputError(
            f"The policy {policy.name} was made for {made_for}, not {name}. Use the task "
            f"{made_for}, or another policy; `allweather train` makes one."
        )
    return policy


def suit_policy(
    policy: Policy, task: Task, config: EnvConfig, side: int | None = None
) -> tuple[Task, EnvConfig]:
    """Does `task.configure` for a policy, or refuses it. `side` is for one that has no size."""
    spec = policy.spec
    size = frame_size(spec.size or side)
    if config.size and spec.size and config.size != size:
        raise InputError(f"The policy takes frames of size {spec.size}. Leave `size` out.")
    task, config = task.configure(config, size, spec.action_repeat)
    policy.check_spaces(task.observation_space, task.action_space)
    return task, config


def trained_task(policy: Policy) -> str:
    """Returns the task that a policy names. A file must not be able to name a module to import."""
    if not policy.spec.task or ":" in policy.spec.task:
        raise InputError(
            f"{policy.name} was trained on a factory's environment. Name it with --task."
        )
    return policy.spec.task


def policy_warnings(policy: Policy, task: str) -> list[str]:
    """Says if a task has other options than the policy was trained with."""
    made_for = policy.spec.task
    if made_for and made_for != task and base_name(made_for) == base_name(task):
        return [f"The policy was trained on {made_for}, and this is {task}."]
    return []


def _reference(task: str) -> Path:
    shipped = shipped_files("policies")
    if task not in shipped:
        raise InputError(
            f"No reference policy ships for {task}; there is one for {', '.join(shipped)}. "
            "Give your own, as a Stable-Baselines3 zip or as module:name, or train one, as with "
            f"`allweather train distill --task {task} --out DIR`."
        )
    return shipped[task]


def _from_file(path: Path, name: str, device: str) -> Policy:
    weights = Weights.load(path, "policy")
    with weights.trusting_config():
        policy = get_agent(weights.config["agent"]).load(weights, pick_device(device))
        note = policy.note
        if interface := weights.config.get("interface"):
            policy = InterfacedPolicy(policy, TypeAdapter(Interface).validate_python(interface))
    policy.name = f"{name} ({note})" if note else name
    policy.note, policy.hash = note, weights.hash
    policy.code = source_hash(reachable(policy, into_libraries=True))
    policy.training_seed = weights.provenance.get("seed")
    return policy
