"""`restore`: repaired copies of recordings. No simulator is involved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from allweather.adapter.adapt import RestoreTransform
from allweather.adapter.runtime import Adapter
from allweather.adapter.scaling import TILE
from allweather.compute.devices import keep_freed_memory
from allweather.core.bounds import checked
from allweather.core.files import StrPath
from allweather.workflows.command import command
from allweather.workflows.file_plan import FilePlan, Fps, plan_files
from allweather.workflows.map_files import FrameMap, Outcome, map_files


@dataclass(frozen=True)
class Plan:
    """The checked arguments."""

    files: FilePlan
    adapter: Adapter
    scale: float | None
    tile: int
    side_by_side: bool


@checked
def resolve(
    source: StrPath,
    out: StrPath,
    adapter: StrPath | Adapter,
    *,
    scale: float | None = None,
    tile: int = TILE,
    side_by_side: bool = False,
    fps: Fps | None = None,
    video_ending: str | None = None,
    image_ending: str | None = None,
    compact: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    task: str | None = None,
) -> Plan:
    """Repairs a video, an image or a folder of them, frame by frame and at their own size.

    Args:
        source: A video, an image, or a folder, which is searched with its subfolders.
        out: A file for a file, a folder for a folder. The ending picks the format. Each output
            gets a record beside it, with .jsonl added to its name.
        adapter: A run folder, a file, a shipped adapter's name or module:callable.
        scale: The adapter runs on frames scaled by this, and its enlarged correction is added to
            each frame. 1 is their own resolution. The default is the adapter's working size.
        tile: The side of the tiles in which a large frame is done. Smaller ones need less memory.
        side_by_side: Writes each input frame on the left of its repair.
        fps: Treats the images in each folder as one sequence at this frame rate. The output may
            then be a video.
        video_ending: The format of a folder's videos, such as .mkv. The default is their own.
        image_ending: The format of a folder's images, such as .png. The default is their own.
        compact: Writes small videos that any player opens.
        overwrite: Replaces outputs that exist. Without it, a folder run keeps the outputs that it
            has already made, and carries on.
        device: auto, cpu, cuda or cuda:N.
        task: Picks the mask head of an adapter that has one for each task.

    Returns:
        The files written and kept. A bad file in a folder raises nothing, and is in `failed`.
    """
    if not isinstance(adapter, Adapter):
        adapter = Adapter.load(adapter, "restored", device, task)
    adapter = adapter.with_output("restored").with_scale(scale, tile)
    files = plan_files(source, out, fps, video_ending, image_ending, compact, overwrite)
    return Plan(files, adapter, scale and float(scale), tile, side_by_side)


def run(plan: Plan) -> Outcome:
    """Writes the copies and their records."""
    keep_freed_memory()

    def make_map(name: str) -> FrameMap:
        transform = RestoreTransform(plan.adapter)

        def repair(frame: np.ndarray, seconds: float) -> tuple[np.ndarray, Mapping[str, Any]]:
            pixels, confidence = transform.restore(frame)
            shown = np.hstack([frame, pixels]) if plan.side_by_side else pixels
            return shown, {"confidence": confidence and round(confidence, 4)}

        return repair

    settings = {
        "adapter": plan.adapter.name,
        "adapter_hash": plan.adapter.hash,
        "scale": plan.scale,
        "tile": plan.tile,
        "side_by_side": plan.side_by_side,
    }
    return map_files(plan.files, make_map, settings)


restore = command(resolve, run)
