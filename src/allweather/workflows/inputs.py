"""Hashes of what a run reads beside its settings, which must be unchanged for it to be reused."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from allweather.adapter.backends.foreign import CallableRestorer
from allweather.adapter.runtime import Adapter
from allweather.agents.factored.belief import load_guide
from allweather.agents.registry import SHIPPED, get_agent
from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.fingerprint import partial_hash, path_hash
from allweather.core.global_rngs import GlobalRngs
from allweather.core.seeds import derive_rng
from allweather.envs.task import EnvConfig, Task
from allweather.rollout.check import fingerprint
from allweather.training.plan import Plan

FORMAT = 1
TRAINING_INPUTS = "inputs.json"

Inputs = dict[str, str | None]
"""Each hash under the words that name it in a message. None is unknown, and so never the same."""

# What each option reads of a run folder.
WEIGHTS = {
    **dict.fromkeys(("policy", "run", "base"), ("policy",)),
    **dict.fromkeys(("adapter", "eval_adapter", "specialist", "guide"), ("adapter",)),
    "teacher": ("teacher", "policy"),
    "init": ("adapter", "policy", "policy/checkpoint"),
}
PATHS = (*WEIGHTS, "data", "videos", "masks", "backgrounds", "vecnormalize")
"""The options that may name a file or a folder."""


def option_hash(option: str, path: Path) -> str | None:
    """Hashes the file or the folder that an option names. Of a run, only its weights count."""
    if option not in WEIGHTS or not path.is_dir():
        return path_hash(path)
    stored = [path / f"{name}.safetensors" for name in WEIGHTS[option]]
    return "".join(filter(None, map(path_hash, stored))) or path_hash(path)


def named_files(value: object) -> Iterator[Path]:
    """Yields the files that a setting of the user's own names, at any depth."""
    if isinstance(value, str | os.PathLike):
        if os.path.isfile(path := Path(value)):  # noqa: PTH113 (any text is asked about)
            yield path
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from named_files(item)


def agent_inputs(name: str) -> Inputs:
    """Returns the hash of a user's agent."""
    return {} if name in SHIPPED else {f"the code of the agent {name}": get_agent(name).code()}


def environment_inputs(task: Task, config: EnvConfig) -> Inputs:
    """Returns the hash of a user's environment, from its code and the start of an episode."""
    found = fingerprint(task, config, steps=3)  # few, since they run here and not in a worker
    return {"the environment": found} if found else {}


def restorer_sample(adapter: Adapter) -> list[int]:
    """The mean colour of a repaired test frame, which shows a file that is read only as it runs."""
    frame = derive_rng(0, "test frame").integers(256, size=(64, 64, 3), dtype="uint8")
    with contextlib.suppress(InputError), GlobalRngs(0):  # it may need another size
        return adapter(frame).mean((0, 1)).astype(int).tolist()
    return []


def training_inputs(plan: Plan) -> Inputs:
    """Hashes what a training run reads, and its config does not tell."""
    setup = plan.setup
    agent = plan.config["agent"]
    inputs = agent_inputs(agent) | environment_inputs(setup.task, setup.config)
    if code := setup.config.suite.code:
        inputs["the code of the suite"] = code
    if setup.adapter and isinstance(inner := setup.adapter.restorer.inner, CallableRestorer):
        code = partial_hash(inner.target)
        inputs["the restorer"] = partial_hash(code, restorer_sample(setup.adapter))
    if plan.start and plan.start.checkpoint:
        inputs["the run that it starts from"] = option_hash("init", plan.start.path)
    settings = vars(plan.settings)
    if agent in SHIPPED:
        if (teacher := settings.get("teacher")) and Path(teacher).exists():
            inputs["the teacher"] = option_hash("teacher", Path(teacher))
        if base := settings.get("base"):
            inputs["the base"] = option_hash("base", Path(base))
        inputs |= {name: partial_hash(code) for name, code in plan.settings.user_code().items()}
        if guide := load_guide(settings.get("guide"), setup):
            inputs["the guide"] = guide.hash
        settings = {}
    named = named_files([settings, setup.task.settings.get("env_kwargs")])
    return inputs | {f"the file {path}": path_hash(path) for path in named}


def check_training_inputs(folder: Path, inputs: Inputs) -> None:
    """Records the inputs of a run that has none, and refuses one that had others."""
    old = read_inputs(folder / TRAINING_INPUTS)
    if old is None and inputs:
        write_inputs(folder / TRAINING_INPUTS, inputs)
    elif changed := changes(old or {}, inputs):
        raise InputError(
            f"{folder} holds a run from before {' and '.join(changed)} changed. Put that back to "
            "carry on, or choose another output folder."
        )


def changes(old: Inputs, new: Inputs) -> list[str]:
    """Names the inputs that both have, and that differ or are unknown."""
    return [name for name in new if name in old and (new[name] is None or new[name] != old[name])]


def read_inputs(path: Path) -> Inputs | None:
    """Reads a file of `write_inputs`, if it is there."""
    if not path.exists():
        return None
    record = files.read_json(path)
    files.check_format(path, record.get("format"), FORMAT)
    if not isinstance(record.get("inputs"), dict):
        raise InputError(f"{path} does not list a run's inputs. Restore or delete it.")
    return record["inputs"]


def write_inputs(path: Path, inputs: Inputs) -> None:
    """Replaces `path` atomically."""
    files.write_json(path, {"format": FORMAT, "inputs": inputs})
