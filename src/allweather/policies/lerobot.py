"""A LeRobot checkpoint, with the processors that normalise its observations and actions."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.imports import require, wrap_user_errors

PROCESSORS = ("policy_preprocessor.json", "policy_postprocessor.json")
# From a training run's folder down to the checkpoint's own.
_PLACES = (".", "pretrained_model", "checkpoints/last/pretrained_model")


def find_checkpoint(path: Path) -> Path | None:
    """Returns the folder that `save_pretrained` wrote, if `path` is one or leads to one."""
    for folder in (path / place for place in _PLACES):
        if (folder / "config.json").is_file() and not (folder / "policy.safetensors").exists():
            config = files.read_json(folder / "config.json")
            if {"type", "input_features"} <= config.keys():
                return folder
    return None


def checkpoint_hash(folder: Path, *settings: object) -> str:
    paths = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors"))
    return files.short_hash(ascii([*map(files.file_hash, paths), *settings]))


class Checkpoint:
    """Takes a dataset's step, or an observation of one of LeRobot's environments.

    `chunk` replaces the checkpoint's `n_action_steps`; the policy keeps its own queue.
    """

    def __init__(self, folder: Path, device: torch.device, chunk: int | None, trust: bool) -> None:
        for name in ("model.safetensors", *PROCESSORS):
            if not (folder / name).is_file():
                raise InputError(
                    f"The checkpoint {folder} lacks {name}. Save the policy and both of its "
                    "processors there, or convert an older one with LeRobot's migration script."
                )
        require("lerobot", "A LeRobot checkpoint")
        from lerobot import processor
        from lerobot.configs.policies import PreTrainedConfig
        from lerobot.policies import factory

        consent = {"trust_remote_code": True} if trust else {}
        with wrap_user_errors(f"Loading the checkpoint {folder}"), _asking_for_trust(folder):
            config = PreTrainedConfig.from_pretrained(folder, **consent)
            config.device = str(device)
            if hasattr(config, "pretrained_backbone_weights"):  # the checkpoint has them
                config.pretrained_backbone_weights = None
            if chunk:
                _set_chunk(config, chunk)
            policy_class = factory.get_policy_class(config.type)
            self._policy = policy_class.from_pretrained(folder, config=config, strict=True).eval()
            self._before, self._after = factory.make_pre_post_processors(
                config,
                str(folder),
                preprocessor_overrides={"device_processor": {"device": str(device)}},
                **consent,
            )
        if bind := getattr(processor, "bind_relative_anchor", None):
            bind(self._policy, self._before)
        self._folder = folder
        steps = (getattr(step, "rename_map", {}) for step in self._before.steps)
        names = {new: old for step in steps for old, new in step.items()}
        self._shapes = {names.get(k, k): tuple(f.shape) for k, f in config.input_features.items()}

    def reset(self) -> None:
        for part in (self._policy, self._before, self._after):
            part.reset()

    def select_action(self, obs: Any) -> torch.Tensor:
        given = _by_lerobot_keys(obs)
        # LeRobot pads the cameras that a policy calls empty.
        wanted = {key: shape for key, shape in self._shapes.items() if "empty_camera" not in key}
        if missing := wanted.keys() - given.keys():
            raise InputError(
                f"The checkpoint {self._folder} takes {', '.join(sorted(missing))}, and the "
                f"observation has {', '.join(given)}. Use the dataset or the environment that it "
                "was trained on, or rename the entries with --preprocess."
            )
        batch = {key: _tensor(given[key], shape) for key, shape in wanted.items()}
        action = self._policy.select_action(self._before(batch | {"task": [given.get("task", "")]}))
        return self._after(action)[0]


@contextlib.contextmanager
def _asking_for_trust(folder: Path) -> Iterator[None]:
    """Words LeRobot's refusal to import what a file names."""
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        what = str(error).partition(" requires")[0]
        raise InputError(
            f"The checkpoint {folder} names code of its own ({what}). To run it, pass --trust."
        ) from None


def _set_chunk(config: Any, chunk: int) -> None:
    if not hasattr(config, "n_action_steps"):
        raise InputError(f"A {config.type} policy has no chunks of actions. Drop --chunk.")
    config.n_action_steps = chunk
    config.__post_init__()  # which checks it against the length of a chunk


def _by_lerobot_keys(obs: Any) -> dict[str, Any]:
    """Names an environment's entries as LeRobot's evaluation does. A dataset's keep their names."""
    names = {"pixels": "observation.image", "agent_pos": "observation.state", "task": "task"}
    found: dict[str, Any] = {}
    for key, value in (obs if isinstance(obs, Mapping) else {"pixels": obs}).items():
        if key == "pixels" and isinstance(value, Mapping):
            found |= {f"observation.images.{name}": frame for name, frame in value.items()}
        else:
            name = names.get(key, f"observation.{key.removeprefix('observation.')}")
            found[name] = value
    return found


def _tensor(value: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """A batch of one. An (H, W, C) uint8 frame becomes (C, H, W) from 0 to 1."""
    array = np.array(value, ndmin=1)
    if array.dtype == np.uint8 and array.ndim == len(shape) == 3:
        return torch.from_numpy(array).permute(2, 0, 1)[None] / 255
    return torch.from_numpy(array)[None].float()
