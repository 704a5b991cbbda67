"""`Adapter`: a trained adapter, frozen, from NumPy frames to NumPy frames."""

import copy
import os
import re
import reprlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import numpy as np
import torch
from annotated_types import Interval

from allweather.adapter.backends.base import Output, Restorer, State, Traits, join_states
from allweather.adapter.backends.foreign import CallableRestorer
from allweather.adapter.backends.network import open_network
from allweather.adapter.backends.onnx import Exported, OnnxRestorer, Session
from allweather.adapter.scaling import BLEND, TILE, Rescaled
from allweather.adapter.shapes import shaped_like, to_rgb_batch
from allweather.adapter.stream import AdapterStream
from allweather.compute.weights import Weights, shipped_files, weights_file
from allweather.core.bounds import checked
from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath
from allweather.core.fingerprint import code_hash
from allweather.core.imports import import_object, is_import, require
from allweather.media.frames import MAX_SIDE, to_frames, to_tensor

Arrays = dict[str, np.ndarray]
Scale = Annotated[float, Interval(ge=0.001, le=1)]
Tile = Annotated[int, Interval(ge=BLEND, le=MAX_SIDE)]
_PIXELS_PER_PASS = {"cpu": 16 * 84 * 84, "cuda": 256 * 84 * 84, "mps": 64 * 84 * 84}
FILE_NAME = "adapter.safetensors"
HUB_PREFIX = "hf:"

Source = StrPath | Callable[..., Any]


@dataclass(frozen=True)
class Outputs:
    """All that an adapter makes of some frames. What it cannot make is None.

    Attributes:
        restored: The frames without their corruption, in their own shape.
        foreground: The restored foreground on black.
        mask: (..., H, W) float32: the probability that a pixel is foreground.
        confidence: (...) float32: the probability that a frame is repaired well.
    """

    restored: np.ndarray
    foreground: np.ndarray | None
    mask: np.ndarray | None
    confidence: np.ndarray | None


class Adapter(Traits):
    """Repairs frames, with no label of the corruption.

    Make one with `Adapter.load`. A call takes each frame by itself and keeps no state; for the
    consecutive frames of a camera, `stream` does better. Frames are uint8: RGB, (..., H, W, 3), or
    grey, (..., H, W, 1) or (H, W).

    Attributes:
        output: What a call returns: "foreground", "restored" or "masked".
        output_was_chosen: Whether the caller named it, rather than leaving it to the file.
        size: (H, W) of the largest frames that it was fitted on, or None if that is not known.
        any_size: Whether it repairs each frame at its own size, rather than at the scale of `size`.
        tasks: The tasks that it was fitted on, where they are known.
        scenes: The scenes that it was fitted on.
        name: What results call it.
        hash: Identifies its weights, or its ONNX file. A callable has none, but see `code`.
        provenance: The command, seed, budget and hardware that made it.
        has_mask: Whether it can tell the foreground from the rest.
        has_monitor: Whether it gives a confidence.

    >>> adapter = Adapter.load("dmc")
    >>> adapter(np.zeros((2, 84, 84, 3), np.uint8)).shape, adapter.output
    ((2, 84, 84, 3), 'foreground')
    """

    def __init__(self, restorer: Restorer, name: str, output: Output | None = None) -> None:
        super().__init__(**vars(restorer.traits))
        self.restorer = Rescaled(restorer)
        self.name = name
        self.output = self.output if output is None else output
        self.output_was_chosen = output is not None
        check_choice("output", self.output, get_args(Output))
        if self.output != "restored" and not self.has_mask:
            raise InputError(
                f"The adapter {name} has no mask, so it cannot give the {self.output} output. Use "
                "it with a policy that saw the full scene, or fit one on frames with masks."
            )

    @classmethod
    def load(
        cls,
        source: Source,
        output: Output | None = None,
        device: str | torch.device = "auto",
        task: str | None = None,
    ) -> "Adapter":
        """Loads an adapter, or someone else's restorer.

        Args:
            source: A shipped adapter's name ("general", "dmc"); a .safetensors or .onnx file; a
                folder from `fit` or `harden`; "hf:owner/name"; or a restorer, as a callable or as
                "module:callable".
            output: "foreground" for a policy trained on the foreground scene, or "restored" for
                one trained on the full scene. "masked" is the foreground without the repair.
                The default is in the file.
            device: auto, cpu, cuda or cuda:N.
            task: Picks the mask head of an adapter that has one for each task.
        """
        return cls(open_restorer(source, device, task), source_name(source), output)

    @property
    def code(self) -> str | None:
        """Identifies a callable by its code and its state as they are now, if those can be read."""
        inner = self.restorer.inner
        return code_hash(inner.target) if isinstance(inner, CallableRestorer) else None

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Repairs frames into new ones of the same shape."""
        return self._run(frames, [self.output])[self.output]

    def stream(self) -> AdapterStream:
        """Returns a callable for the consecutive frames of one camera, with its own memory."""
        return AdapterStream(self)

    def with_confidence(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns what a call does, and each frame's confidence if there is a monitor."""
        results = self._run(frames, [self.output, "confidence"])
        return results[self.output], results.get("confidence")

    def outputs(self, frames: np.ndarray) -> Outputs:
        """Returns both outputs, the mask and the confidence for some frames."""
        names = "restored", "foreground", "mask", "confidence"
        results = self._run(frames, names)
        return Outputs(results["restored"], *map(results.get, names[1:]))

    def step(
        self, frames: np.ndarray, state: State, is_first: np.ndarray, names: Collection[str]
    ) -> tuple[Arrays, State]:
        """`Restorer.step` on (B, H, W, 3) uint8 frames. What it cannot make is left out."""
        size, device = (frames.shape[1], frames.shape[2]), self.device
        working = self.restorer.working_size(size)
        can_make = {"foreground": self.has_mask, "mask": self.has_mask}
        can_make["confidence"] = self.has_monitor
        parts: dict[str, list[np.ndarray]] = {n: [] for n in names if can_make.get(n, True)}
        # A Mender enlarges tiny frames, so they cost it as much as usual ones.
        pixels = max(size[0] * size[1], working[0] * working[1], 84 * 84 if self.any_size else 0)
        batch, states = max(_PIXELS_PER_PASS[device.type] // pixels, 1), []
        for start in range(0, len(frames), batch):
            rows = slice(start, start + batch)
            x, first = to_tensor(frames[rows], device), torch.from_numpy(is_first[rows]).to(device)
            results, after = self.restorer.step(x, tuple(t[rows] for t in state), first, parts)
            states.append(after)
            for name, chunks in parts.items():
                chunks.append(_to_array(name, results[name]))
        arrays = {name: np.concatenate(chunks) for name, chunks in parts.items()}
        return arrays, join_states(states)

    def with_output(self, output: Output) -> "Adapter":
        """Returns the same adapter with another output."""
        other = Adapter(self.restorer.inner, self.name, output)
        other.restorer = self.restorer
        return other

    @checked
    def with_scale(self, scale: Scale | None = None, tile: Tile = TILE) -> "Adapter":
        """Returns the same adapter for frames of any size. The arguments are `restore`'s."""
        other = copy.copy(self)
        other.restorer = Rescaled(self.restorer.inner, scale, tile, quiet=True)
        return other

    def warnings(self, task: str, scene: str) -> list[str]:
        """Says how a task or a scene departs from what it was fitted on."""
        warnings = []
        if self.tasks and task not in self.tasks:
            warnings.append(
                f"The adapter {self.name} was fitted on {', '.join(self.tasks)}, not on {task}. "
                "`allweather harden` fits one for this task."
            )
        if self.scenes and scene not in self.scenes:
            warnings.append(f"The adapter {self.name} was not fitted on the {scene} scene.")
        return warnings

    def __repr__(self) -> str:
        return f"Adapter({self.name!r}, output={self.output!r})"

    def _run(self, frames: np.ndarray, names: Collection[str]) -> Arrays:
        """Takes each frame as the first of a stream."""
        rgb = to_rgb_batch(frames)
        # A restorer need not take an empty batch.
        batch = rgb if len(rgb) else np.zeros((1, *rgb.shape[1:]), np.uint8)
        results, _ = self.step(batch, (), np.ones(len(batch), bool), names)
        return {name: shaped_like(frames, name, a[: len(rgb)]) for name, a in results.items()}


def _to_array(name: str, result: torch.Tensor) -> np.ndarray:
    if name == "confidence":
        return result.cpu().numpy()
    return result[:, 0].cpu().numpy() if name == "mask" else to_frames(result)


def output_for(scene: str | None) -> Output:
    """The output that suits a policy trained on `scene`."""
    return "foreground" if scene == "foreground" else "restored"


def open_adapter(
    source: "Source | Adapter | None", output: Output | None, device: str, task: str
) -> "Adapter | None":
    """Reads a command's `adapter` and `adapter_output`."""
    if source is None:
        if output:
            raise InputError("`adapter_output` needs an adapter. Name one, or leave it out.")
        return None
    if not isinstance(source, Adapter):
        return Adapter.load(source, output, device, task)
    return source.with_output(output) if output else source


def open_restorer(source: Source, device: str | torch.device, task: str | None) -> Restorer:
    """Opens any of the sources that `Adapter.load` describes."""
    if callable(source):
        return CallableRestorer(source, source_name(source))
    if is_import(source) and not str(source).startswith(HUB_PREFIX) and not Path(source).exists():
        return CallableRestorer(import_object(str(source), "restorer"), str(source))
    path = find_file(source)
    if path.suffix.lower() != ".onnx":
        return open_network(Weights.load(path, "adapter"), device, task)
    session = Session(path)
    if not (weights := session.weights()):
        return OnnxRestorer(session)
    exported = weights.config.get("exported_task")
    network = open_network(weights, device, task or exported)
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
    if not isinstance(source, str | os.PathLike) or not source:
        raise InputError(
            f"An adapter is a name such as 'dmc', a path or a callable; got {reprlib.repr(source)}."
        )
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        return _download(source)
    shipped = shipped_files("adapters")
    path = shipped.get(source, Path(source)) if isinstance(source, str) else Path(source)
    path = path.expanduser()
    if not path.exists():
        raise InputError(
            f"There is no adapter {str(source)!r}. Give the path of a file or of a run folder, "
            f"hf:owner/name, module:callable, or a shipped adapter's name: {', '.join(shipped)}."
        )
    return weights_file(path, "adapter")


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
