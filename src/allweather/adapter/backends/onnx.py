"""Reading ONNX files. One that `export` wrote also holds its weight file, for PyTorch."""

import base64
import importlib
import importlib.util
import logging
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from allweather.adapter.backends.base import Arrays
from allweather.adapter.backends.network import Network
from allweather.compute.weights import Weights
from allweather.core.errors import AllweatherError, InputError
from allweather.core.timing import seconds_per_call

log = logging.getLogger(__name__)

INPUT = "frames"
WEIGHTS_KEY = "allweather.weights"


def need(package: str, job: str) -> Any:
    """Imports a package of the `onnx` extra, or says how to get it."""
    try:
        return importlib.import_module(package)
    except ImportError:
        raise AllweatherError(f"{job} needs {package}: pip install 'allweather[onnx]'.") from None


def open_session(path: Path) -> Any:
    """Opens a file in ONNX Runtime on the CPU, with as many threads as PyTorch has."""
    runtime = need("onnxruntime", f"Running {path.name}")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Threads that spin between frames would take the simulator's core.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # noqa: BLE001 (its error types share no base)
        raise _unreadable(path, error) from None


def try_session(path: Path) -> Any:
    """Returns what `open_session` does, or None if ONNX Runtime is not installed."""
    return open_session(path) if importlib.util.find_spec("onnxruntime") else None


def embedded_weights(path: Path, session: Any) -> Weights | None:
    """Returns the weight file inside an ONNX file, or None if `export` did not write it.

    `session` is the file's, from `try_session`.
    """
    if session is not None:
        metadata = session.get_modelmeta().custom_metadata_map
    else:
        onnx = need("onnx", f"Reading {path.name}")
        try:
            model = onnx.load_model_from_string(path.read_bytes())
        except importlib.import_module("google.protobuf.message").DecodeError as error:
            raise _unreadable(path, error) from None
        metadata = {entry.key: entry.value for entry in model.metadata_props}
    if WEIGHTS_KEY not in metadata:
        return None
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        try:
            copy.write_bytes(base64.b64decode(metadata[WEIGHTS_KEY]))
            return Weights.load(copy, "adapter")
        except ValueError as error:
            raise InputError(
                f"{path}: {str(error).replace(str(copy), 'its weight file')}"
            ) from None


class Exported:
    """One of our adapters as an ONNX file. ONNX Runtime runs it where it can and is faster.

    The graph gives one output at one size. PyTorch serves whatever else is asked for.
    """

    def __init__(self, path: Path, network: Network, session: Any = None) -> None:
        self._path, self._network, self.traits = path.resolve(), network, network.traits
        self._session, self._pid = None, os.getpid()
        if network.device.type == "cpu" and (session := session or try_session(path)):
            self._session = session
            self._names = {output.name for output in session.get_outputs()}
            frame, names = np.zeros((1, *network.size, 3), np.uint8), list(self._names)
            theirs = seconds_per_call(lambda: session.run(names, {INPUT: frame}), 0.1)
            if theirs > seconds_per_call(lambda: network.run(frame, names, False), 0.1):
                self._session = None
        log.info("%s runs in %s.", path.name, "ONNX Runtime" if self._session else "PyTorch")

    def run(self, frames: np.ndarray, names: Collection[str], native: bool) -> Arrays:
        # A session's threads do not survive a fork.
        fits = frames.shape[1:3] == self.traits.size and os.getpid() == self._pid
        if self._session is None or not fits or not self._names.issuperset(names):
            return self._network.run(frames, names, native)
        batches = np.split(frames, range(16, len(frames), 16))
        parts = [self._session.run(list(names), {INPUT: np.ascontiguousarray(b)}) for b in batches]
        return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Exported, (self._path, self._network)


def _unreadable(path: Path, error: Exception) -> InputError:
    reason = str(error).strip().splitlines()[0].rpartition("failed:")[2]
    return InputError(f"{path} is truncated, or is not an ONNX file that runs here ({reason}).")
