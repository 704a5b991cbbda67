"""Writing an adapter as an ONNX graph, with its weight file inside."""

import base64
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from allweather.adapter.backends.base import Output
from allweather.adapter.backends.network import Network
from allweather.adapter.backends.onnx import INPUT, STATE, WEIGHTS_KEY, Session
from allweather.adapter.runtime import Adapter
from allweather.core.errors import AllweatherError
from allweather.core.files import replacing
from allweather.corruptions.generator import GeneratedClips
from allweather.corruptions.operators import VDCS, corrupt
from allweather.media.frames import Size, to_grey

MAX_STRAY_SHARE = 1e-3
ODD_SIZE = 61, 107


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

    from allweather.adapter.graphs import build_graph

    weights, reference = network.weights, Adapter(network, path.name, output)
    model = build_graph(network, [output, "confidence"] if reference.has_monitor else [output])
    with replacing(path) as scratch, tempfile.TemporaryDirectory() as folder:
        config = weights.config | {"output": output, "exported_task": task}
        dataclasses.replace(weights, config=config).save(inner := Path(folder, "weights"))
        model.metadata_props.add(key=WEIGHTS_KEY, value=base64.b64encode(inner.read_bytes()))
        onnx.save(model, scratch)

        session, clips = Session(scratch), [_test_frames(network.size)]
        if reference.any_size:
            clips.append(to_grey(_test_frames(ODD_SIZE)))
        pairs = [pair for clip in clips for pair in _differences(session, reference, clip)]
        errors = np.concatenate([levels.ravel() for levels, _ in pairs])
        drift = max(drift for _, drift in pairs)
        result = Export(path, int(errors.max()), float((errors > 1).mean()))
        if result.stray_share > MAX_STRAY_SHARE or drift > 0.05:
            raise AllweatherError(
                f"The export does not match PyTorch: {result.stray_share:.2%} of its pixels are "
                f"off by over one level, and its confidence by {drift:.2f}. Nothing was written. "
                "Try the versions of onnx and onnxruntime in constraints.txt."
            )
    return result


def _test_frames(size: Size) -> np.ndarray:
    """Generated scenes, clean and under each VDCS operator, so that several experts are met."""
    clips = GeneratedClips("train")
    *scenes, clean = (clips.open(n, size)(0) for n in range(len(VDCS) + 1))
    corrupted = [corrupt(scene, op.name, seed=0) for scene, op in zip(scenes, VDCS, strict=True)]
    return np.stack([clean, *corrupted])


def _differences(
    session: Session, reference: Adapter, frames: np.ndarray
) -> Iterator[tuple[np.ndarray, float]]:
    """Yields how far off each pixel and the confidence are, for each frame as a stream's next."""
    stream = reference.stream()
    state: dict[str, np.ndarray] = {}
    for frame in frames[:, None]:
        theirs, *others = session.graph.run(None, {INPUT: frame} | state)
        if reference.any_size:
            state = {STATE: others[-1]}
        ours, confidence = stream.with_confidence(frame)
        drift = 0 if confidence is None else np.abs(others[0] - confidence).max()
        yield np.abs(theirs.astype(int) - ours).max(-1), drift
