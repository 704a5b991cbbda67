"""Writing an adapter as an ONNX graph, with its weight file inside."""

import base64
import dataclasses
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from allweather.adapter.backends.base import Output
from allweather.adapter.backends.network import Network, load_net, read_off
from allweather.adapter.backends.onnx import INPUT, WEIGHTS_KEY, Session
from allweather.adapter.models.aco_moe import to_unit
from allweather.adapter.models.frozen import Frozen
from allweather.adapter.runtime import Adapter
from allweather.core.errors import AllweatherError
from allweather.core.files import replacing
from allweather.corruptions.generator import GeneratedClips
from allweather.corruptions.operators import VDCS, corrupt

OPSET = 18
MAX_STRAY_SHARE = 1e-3


class Export(NamedTuple):
    """An exported file, and how its output compares with PyTorch's on the test frames.

    Attributes:
        largest_error: In grey levels.
        stray_share: The share of pixels that are off by more than one level.
    """

    path: Path
    largest_error: int
    stray_share: float


def write_onnx(network: Network, output: Output, task: str | None, path: Path) -> Export:
    """Replaces `path`, unless the graph's results differ from PyTorch's."""
    import onnx

    weights, reference = network.weights, Adapter(network, path.name, output)
    names: list[str] = [output, "confidence"] if reference.has_monitor else [output]
    # Generated scenes, clean and under each VDCS operator, so that several experts are met.
    clips = GeneratedClips("train")
    *scenes, clean = (clips.open(n, network.size)(0) for n in range(len(VDCS) + 1))
    corrupted = [corrupt(scene, op.name, seed=0) for scene, op in zip(scenes, VDCS, strict=True)]
    frames = np.stack([clean, *corrupted])

    with replacing(path) as scratch, tempfile.TemporaryDirectory() as folder:
        # The tracing exporter takes batches whose size depends on the data, as routing makes them.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _Graph(network, names).eval(),
                (torch.from_numpy(frames[:2]),),
                scratch,
                input_names=[INPUT],
                output_names=names,
                dynamic_axes={name: {0: "batch"} for name in (INPUT, *names)},
                opset_version=OPSET,
                dynamo=False,
            )
        config = weights.config | {"output": output, "exported_task": task}
        dataclasses.replace(weights, config=config).save(inner := Path(folder, "weights"))
        model = onnx.load(scratch)
        # Tracing leaves the first output's shape unknown.
        sides = model.graph.output[0].type.tensor_type.shape.dim[1:]
        for side, length in zip(sides, frames.shape[1:], strict=True):
            side.dim_value = length
        model.metadata_props.add(key=WEIGHTS_KEY, value=base64.b64encode(inner.read_bytes()))
        onnx.save(model, scratch)

        theirs = Session(scratch).graph.run(None, {INPUT: frames})
        ours, confidence = reference.with_confidence(frames)
        errors = np.abs(theirs[0].astype(int) - ours).max(-1)
        result = Export(path, int(errors.max()), float((errors > 1).mean()))
        drift = 0 if confidence is None else np.abs(theirs[1] - confidence).max()
        if result.stray_share > MAX_STRAY_SHARE or drift > 0.05:
            raise AllweatherError(
                f"The export does not match PyTorch: {result.stray_share:.2%} of its pixels are "
                f"off by over one level, and its confidence by {drift:.2f}. Nothing was written. "
                "Try the versions of onnx and onnxruntime in constraints.txt."
            )
    return result


class _Graph(nn.Module):
    def __init__(self, network: Network, names: list[str]) -> None:
        super().__init__()
        self._frozen = Frozen(load_net(network.weights), portable=True)
        self.net, self._head, self._names = self._frozen.net, network.head, names
        self._size = network.size

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        x = to_unit(frames.permute(0, 3, 1, 2).float()).reshape(-1, 3, *self._size)
        repair = self._frozen(x, self._head)
        image, *others = (read_off(name, x, repair) for name in self._names)
        return image.to(torch.uint8).permute(0, 2, 3, 1), *others
