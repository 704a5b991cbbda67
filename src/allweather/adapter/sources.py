"""From what a user calls an adapter to its weights or its restorer."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from allweather.adapter.backends.base import Restorer
from allweather.adapter.backends.foreign import CallableRestorer, OnnxRestorer
from allweather.adapter.backends.network import Network
from allweather.adapter.backends.onnx import Exported, Session
from allweather.compute.weights import SHIPPED, Weights
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.imports import import_object, require

FILE_NAME = "adapter.safetensors"
HUB_PREFIX = "hf:"

Source = StrPath | Callable[..., Any]


def open_restorer(source: Source, device: str | torch.device, task: str | None) -> Restorer:
    """Opens any of the sources that `Adapter.load` describes."""
    if callable(source):
        return CallableRestorer(source, source_name(source))
    is_import = isinstance(source, str) and re.fullmatch(r"[\w.]+:\w+", source)
    if is_import and not str(source).startswith(HUB_PREFIX) and not Path(source).exists():
        return CallableRestorer(import_object(str(source), "restorer"), str(source))
    path = find_file(source)
    if path.suffix.lower() != ".onnx":
        return Network(Weights.load(path, "adapter"), device, task)
    session = Session(path)
    if not (weights := session.weights()):
        return OnnxRestorer(session)
    exported = weights.config.get("exported_task")
    network = Network(weights, device, task or exported)
    # The graph is for a CPU, and holds only the mask head of the task that it was exported for.
    other_head = weights.config.get("task_heads") and task not in (None, exported)
    if other_head or network.device.type != "cpu":
        return network
    return Exported(session, network)


def load_weights(source: StrPath) -> Weights:
    """Reads the weights of one of our adapters, from an exported file too."""
    path = find_file(source)
    if path.suffix.lower() != ".onnx":
        return Weights.load(path, "adapter")
    if weights := Session(path).weights():
        return weights
    raise InputError(f"{path} is someone else's restorer. Give an adapter that allweather fitted.")


def source_name(source: Source) -> str:
    """What results call an adapter."""
    return getattr(source, "__name__", type(source).__name__) if callable(source) else str(source)


def find_file(source: StrPath) -> Path:
    """Returns the file of a shipped name, a path, a run folder or a Hugging Face repository."""
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        return _download(source)
    shipped = {path.stem: path for path in sorted((SHIPPED / "adapters").glob("*.safetensors"))}
    path = shipped.get(source, Path(source)) if isinstance(source, str) else Path(source)
    path = path.expanduser()
    if not path.exists():
        raise InputError(
            f"There is no adapter {str(source)!r}. Give the path of a file or of a run folder, "
            f"hf:owner/name, module:callable, or a shipped adapter's name: {', '.join(shipped)}."
        )
    if path.is_dir():
        path = path / FILE_NAME
        if not path.exists():
            raise InputError(
                f"{source} holds no {FILE_NAME}. If its fit was stopped, repeat the command."
            )
    return path


def _download(source: str) -> Path:
    """Returns the local copy of `hf:owner/name[/file][@revision]`, from the Hub's cache."""
    parts = re.fullmatch(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(/(?P<file>[^@]+))?(@(?P<rev>.+))?", source)
    if not parts:
        raise InputError(f"A Hub source is hf:owner/name[/file][@revision]; got {source!r}.")
    file = parts["file"] or FILE_NAME
    hub = require("huggingface_hub", source)
    try:
        return Path(hub.hf_hub_download(parts["repo"], file, revision=parts["rev"]))
    except Exception as error:
        raise InputError(
            f"{file} could not be fetched from {parts['repo']} ({type(error).__name__}). Check the "
            "names and the connection; a private repository needs HF_TOKEN."
        ) from error
