"""`export`: an adapter as one ONNX file."""

import logging
from dataclasses import dataclass
from pathlib import Path

from allweather.adapter.backends.base import Output
from allweather.adapter.backends.network import Network, open_network
from allweather.adapter.export import Export, write_onnx
from allweather.adapter.runtime import Adapter, load_weights
from allweather.core.errors import InputError
from allweather.core.files import StrPath, check_replaceable, claimed
from allweather.core.imports import require
from allweather.workflows.command import command

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    network: Network
    output: Output
    task: str | None
    out: Path
    overwrite: bool


def resolve(
    adapter: StrPath,
    out: StrPath,
    *,
    output: Output | None = None,
    task: str | None = None,
    overwrite: bool = False,
) -> Plan:
    """Writes an adapter as ONNX, and checks it against PyTorch.

    The input `frames` and the first output are (B, H, W, C) uint8 of any size, RGB or grey. Then
    come the `confidence`, (B,), if there is a monitor, and `next_state`, which is the optional
    input `state` for the next frames. ACO-MoE and the generic restorers have no state, and
    take RGB at their working size.

    Args:
        adapter: A shipped adapter's name (dmc), a file, a run folder or hf:owner/name.
        out: The .onnx file to write.
        output: What the file gives. The default is the adapter's own.
        task: Picks the mask head of an adapter that has one for each task.
        overwrite: Replaces the file if it exists.
    """
    path = Path(out)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The output must end in .onnx; got {path}.")
    check_replaceable(path, overwrite)
    require("onnx", "Exporting")
    require("onnxruntime", "Checking an export")
    network = open_network(load_weights(adapter), "cpu", task)
    return Plan(network, Adapter(network, str(adapter), output).output, task, path, overwrite)


def run(plan: Plan) -> Export:
    with claimed(plan.out, plan.overwrite):
        result = write_onnx(plan.network, plan.output, plan.task, plan.out)
    message = "Saved %s. It is within %d levels of PyTorch, and %.3f%% of pixels are off by over 1."
    log.info(message, plan.out, result.largest_error, 100 * result.stray_share)
    return result


export = command(resolve, run)
