"""`restore`: repaired copies of recordings. No simulator is involved."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.adapter.scaling import TILE
from allweather.core.bounds import checked
from allweather.core.files import StrPath, short_hash
from allweather.core.machine import keep_freed_memory
from allweather.workflows.command import command
from allweather.workflows.corrupt_files import run
from allweather.workflows.file_plan import FilePlan, Fps, White
from allweather.workflows.map_dataset import DatasetMapper
from allweather.workflows.map_files import FRAME_HASH, FrameMap, Mapper
from allweather.workflows.sources import dataset_to_rewrite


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
    white: White | None = None,
    video_ending: str | None = None,
    image_ending: str | None = None,
    compact: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    task: str | None = None,
    cameras: Sequence[str] | None = None,
) -> Mapper | DatasetMapper:
    """Repairs a video, an image, a folder of them or a robot dataset, at their own size.

    Each video or sequence is one stream, whose earlier frames help with the later ones.

    Args:
        source: A video, an image, a LeRobot, robomimic or Minari dataset, or another folder, which
            is searched with its subfolders.
        out: A file for a file, a folder for a folder. The ending picks the format. Each output
            gets a record beside it, with .jsonl added to its name.
        adapter: A run folder, a file, a shipped adapter's name or module:callable.
        scale: The adapter runs on frames scaled by this, and its enlarged correction is added to
            each frame. 1 is their own resolution. That is the default, but for an adapter with
            one working size.
        tile: The side of the tiles in which such an adapter, or someone else's restorer, does a
            large frame. Smaller ones need less memory.
        side_by_side: Writes each input frame on the left of its repair.
        fps: Treats the images in each folder as one sequence at this frame rate. The output may
            then be a video.
        white: The value of white in images of more than 8 bits, such as 4095 for 12 bits. By
            default it follows from their brightest value, where that leaves no doubt.
        video_ending: The format of a folder's videos, such as .mkv. The default is their own.
        image_ending: The format of a folder's images, such as .png. The default is their own.
        compact: Writes small videos that any player opens.
        overwrite: Replaces outputs that exist. Without it, a folder run keeps the outputs that it
            has already made, and carries on.
        device: auto, cpu, cuda or cuda:N.
        task: Picks the mask head of an adapter that has one for each task.
        cameras: Those of a dataset. The default is every entry that is plainly a camera.

    Returns:
        The files written and kept. A bad file in a folder raises nothing, and is in `failed`.
    """
    if not isinstance(adapter, Adapter):
        adapter = Adapter.load(adapter, "restored", device, task)
    restorer = adapter.with_output("restored").with_scale(scale, tile)

    def make_map(name: str) -> FrameMap:
        keep_freed_memory()
        stream = restorer.stream()

        def repair(frame: np.ndarray, seconds: float) -> tuple[np.ndarray, Mapping[str, Any]]:
            pixels, confidence = stream.with_confidence(frame)
            shown = np.hstack([frame, pixels]) if side_by_side else pixels
            fields: dict[str, Any] = {
                "confidence": None if confidence is None else round(float(confidence), 4)
            }
            if restorer.hash is None:
                fields[FRAME_HASH] = short_hash(pixels.tobytes())
            return shown, fields

        return repair

    settings = {
        "adapter": restorer.name,
        "adapter_hash": restorer.hash,
        "scale": scale and float(scale),
        "tile": tile,
        "side_by_side": side_by_side,
    }
    if not restorer.hash:
        settings["adapter_code"] = restorer.code
    others = {"video_ending": video_ending, "image_ending": image_ending, "white": white}
    if dataset := dataset_to_rewrite(source, cameras, fps, side_by_side=side_by_side, **others):
        # A user's code, and a CUDA graph, serve one thread.
        in_parallel = bool(restorer.hash) and restorer.device.type == "cpu"
        return DatasetMapper(
            dataset, Path(out), make_map, settings, compact, overwrite, in_parallel
        )
    files = FilePlan(source, out, fps, video_ending, image_ending, compact, overwrite, white)
    return Mapper(files, make_map, settings, code_key=None if restorer.hash else "adapter_code")


restore = command(resolve, run)
