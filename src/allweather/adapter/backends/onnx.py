"""Restorers in ONNX Runtime: our own exports, and other people's files."""

import base64
import dataclasses
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.backends.base import Results, State, Traits
from allweather.adapter.backends.foreign import ForeignRestorer
from allweather.adapter.backends.network import MenderNetwork, Network
from allweather.adapter.models.mender import Memory
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.core.files import file_hash, short_hash
from allweather.core.imports import require
from allweather.media.frames import to_frames, to_tensor

_DTYPES = {"tensor(uint8)": "uint8", "tensor(float)": "float32", "tensor(float16)": "float16"}
INPUT = "frames"
STATE, NEXT_STATE = "state", "next_state"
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

    The graph gives one output, and that of ACO-MoE at one size. PyTorch serves whatever else is
    asked for.
    """

    def __init__(self, session: Session, network: Network) -> None:
        # Its frames may be a level off PyTorch's, so its results are not the weight file's.
        self.traits = dataclasses.replace(network.traits, hash=file_hash(session.path))
        self._session = session
        self._network = network
        self._names = [output.name for output in session.graph.get_outputs()]

    def step(
        self, frames: Tensor, state: State, is_first: Tensor, names: Collection[str]
    ) -> tuple[Results, State]:
        fits = self.traits.any_size or frames.shape[2:] == self.traits.size
        # A session's threads do not survive a fork.
        if not fits or self._names[0] not in names or os.getpid() != self._session.pid:
            return self._network.step(frames, state, is_first, names)
        results: Results = {}
        if others := [name for name in names if name not in self._names]:
            results, _ = self._network.step(frames, state, is_first, others)
        if isinstance(self._network, MenderNetwork):
            made, state = self._run_streams(frames, self._network.recall(frames, state, is_first))
        else:
            made = self._run({INPUT: to_frames(frames)})
        return {name: (results | made)[name] for name in names}, state

    def _run_streams(self, frames: Tensor, memory: Memory) -> tuple[Results, Memory]:
        """Runs each stream alone, since ONNX Runtime's rounding depends on the batch."""
        rows = zip(to_frames(frames)[:, None], pack(memory).numpy()[:, None], strict=True)
        steps = [self._run({INPUT: frame, STATE: state}) for frame, state in rows]
        made = {name: torch.cat([step[name] for step in steps]) for name in self._names}
        return made, unpack(made.pop(NEXT_STATE), memory)

    def _run(self, inputs: dict[str, np.ndarray]) -> Results:
        image, *others = self._session.graph.run(None, inputs)
        tensors = to_tensor(image), *map(torch.from_numpy, others)
        return dict(zip(self._names, tensors, strict=True))


def pack(memory: Memory) -> Tensor:
    """Returns a memory as an exported graph's state, (B, D)."""
    return torch.cat([part.flatten(1) for part in memory], 1)


def unpack(state: Tensor, like: Memory) -> Memory:
    """Undoes `pack` for a memory of the given shapes."""
    _, channels, height, width = like.restored.shape
    cut = channels * height * width
    return Memory(state[:, :cut].view_as(like.restored), state[:, cut:].view_as(like.small))


class OnnxRestorer(ForeignRestorer):
    """Runs an ONNX file whose one input is RGB images, and whose first output is their repair.

    They are uint8, or floats in [0, 1], with the channels first or last. A fixed batch size is
    kept to.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(str(session.path))
        self._session = session
        inputs = session.graph.get_inputs()
        shape = [side if isinstance(side, int) else None for side in inputs[0].shape]
        is_image = len(shape) == 4 and 3 in (shape[1], shape[3]) and inputs[0].type in _DTYPES
        if len(inputs) > 1 or not is_image:
            found = "; ".join(f"{one.name} {one.type} {one.shape}" for one in inputs)
            raise InputError(
                f"{session.path} is not a restorer. It needs one input, uint8 or float, of shape "
                f"(B, 3, H, W) or (B, H, W, 3); it has {found}."
            )
        self._input, self._dtype, self._batch = inputs[0].name, _DTYPES[inputs[0].type], shape[0]
        self._channels_first = shape[1] == 3
        height, width = shape[2:] if self._channels_first else shape[1:3]
        size = (height, width) if height and width else None
        self.traits = Traits(size=size, fixed_size=True, hash=_model_hash(session.path))

    def infer(self, frames: np.ndarray) -> tuple[np.ndarray, int]:
        batch = self._batch or 1
        filled = np.concatenate([frames, frames[:1].repeat(-len(frames) % batch, 0)])
        parts = [self._run(part) for part in np.split(filled, len(filled) // batch)]
        result = np.concatenate(parts)[: len(frames)]
        return result, 1 if result.dtype.kind == "f" else 255

    def _run(self, frames: np.ndarray) -> np.ndarray:
        x = frames if self._dtype == "uint8" else (frames / 255).astype(self._dtype)
        x = np.ascontiguousarray(np.moveaxis(x, -1, 1)) if self._channels_first else x
        y = self._session.graph.run(None, {self._input: x})[0]
        return np.moveaxis(y, 1, -1) if y.shape[1] == 3 else y


def _model_hash(path: Path) -> str:
    """Hashes an ONNX file, with the files beside it in which PyTorch's exporter keeps weights."""
    graph = require("onnx", f"Running {path.name}").load(path, load_external_data=False).graph
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    weights = "".join(file_hash(path.parent / name) for name in names)
    return short_hash(file_hash(path) + weights) if weights else file_hash(path)
