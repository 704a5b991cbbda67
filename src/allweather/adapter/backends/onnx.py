"""Reading ONNX files. One that `export` wrote also holds its weight file, for PyTorch."""

import base64
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from allweather.adapter.backends.base import Results, State
from allweather.adapter.backends.network import Network
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.core.imports import require
from allweather.media.frames import to_frames, to_tensor

INPUT = "frames"
WEIGHTS_KEY = "allweather.weights"


class Session:
    """A file in ONNX Runtime on the CPU, with as many threads as PyTorch has. It can be pickled."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._resolved = path.resolve()
        runtime = require("onnxruntime", f"Running {path.name}")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4
        # Threads that spin between frames would take the simulator's core.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.graph = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except Exception as error:  # noqa: BLE001 (its error types share no base)
            reason = str(error).strip().splitlines()[0].rpartition("failed:")[2]
            raise InputError(
                f"{path} is truncated, or is not an ONNX file that runs here ({reason})."
            ) from None
        self.pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._resolved,)

    def weights(self) -> Weights | None:
        """Returns the weight file inside it, or None if `export` did not write it."""
        metadata = self.graph.get_modelmeta().custom_metadata_map
        if WEIGHTS_KEY not in metadata:
            return None
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, self.path.name)
            try:
                copy.write_bytes(base64.b64decode(metadata[WEIGHTS_KEY]))
                return Weights.load(copy, "adapter")
            except ValueError as error:
                reason = str(error).replace(str(copy), "its weight file")
                raise InputError(f"{self.path}: {reason}") from None


class Exported:
    """One of our adapters as an ONNX file, which runs in ONNX Runtime.

    The graph gives one output at one size. PyTorch serves whatever else is asked for.
    """

    def __init__(self, session: Session, network: Network) -> None:
        self.traits = network.traits
        self._session = session
        self._network = network
        self._names = {output.name for output in session.graph.get_outputs()}

    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        # A session's threads do not survive a fork.
        fits = frames.shape[2:] == self.traits.size and os.getpid() == self._session.pid
        in_graph = [name for name in names if fits and name in self._names]
        results: Results = {}
        if others := [name for name in names if name not in in_graph]:
            results, state = self._network.step(frames, state, is_first, others)
        arrays = self._session.graph.run(in_graph, {INPUT: to_frames(frames)}) if in_graph else []
        for name, array in zip(in_graph, arrays, strict=True):
            results[name] = torch.from_numpy(array) if name == "confidence" else to_tensor(array)
        return results, state
