"""`corrupt_files`: stress-test copies of recordings. No simulator is involved."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from allweather.core.bounds import Natural, checked
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.seeds import derive_seed
from allweather.corruptions.stream import Stream
from allweather.corruptions.suites import get_suite
from allweather.workflows.command import command
from allweather.workflows.file_plan import FilePlan, Fps, White
from allweather.workflows.map_dataset import DatasetMapper
from allweather.workflows.map_files import FrameMap, Mapper, Outcome
from allweather.workflows.sources import dataset_to_rewrite

log = logging.getLogger(__name__)


@checked
def resolve(
    source: StrPath,
    out: StrPath,
    suite: str = "vdcs",
    seed: Natural = 0,
    *,
    stay_seconds: Annotated[float, Interval(ge=0.001, le=1e9)] = 2.0,
    fps: Fps | None = None,
    white: White | None = None,
    fixed_pixels: bool = False,
    video_ending: str | None = None,
    image_ending: str | None = None,
    compact: bool = False,
    overwrite: bool = False,
    cameras: Sequence[str] | None = None,
) -> Mapper | DatasetMapper:
    """Corrupts a video, an image, a folder or a robot dataset, and records what each frame met.

    Args:
        source: A video, an image, a LeRobot, robomimic or Minari dataset, or another folder, which
            is searched with its subfolders.
        out: A file for a file, a folder for a folder. The ending picks the format: .mkv is
            lossless; .mp4, .mov, .webm and .avi are nearly so. Each output gets a record beside
            it, with .jsonl added to its name.
        suite: vdcs, unseen, camera, clean, an operator such as rain or rain@0.9, or a TOML file.
        seed: Fixes the schedule and the noise. In a folder, each file's stream comes from this
            and the file's path within the folder.
        stay_seconds: The mean stay in a mode, for suites that switch between modes.
        fps: Treats the images in each folder as one sequence at this frame rate, not one by one.
            The output may then be a video.
        white: The value of white in images of more than 8 bits, such as 4095 for 12 bits. By
            default it follows from their brightest value, where that leaves no doubt.
        fixed_pixels: Keeps lengths and counts as at 84 px instead of scaling them to the frame.
        video_ending: The format of a folder's videos, such as .mkv. The default is their own.
        image_ending: The format of a folder's images, such as .png. The default is their own.
        compact: Writes small videos that any player opens, at the cost of smoothing the noise.
        overwrite: Replaces outputs that exist. Without it, a folder run keeps the outputs that it
            has already made, and carries on.
        cameras: Those of a dataset. The default is every entry that is plainly a camera.

    Returns:
        The files written and kept. A bad file in a folder raises nothing, and is in `failed`.
    """
    chosen = get_suite(suite)
    if chosen.scene is not None:
        raise InputError(
            f"The suite {chosen.name} changes the scene, which needs a simulator or masks, and "
            "files have neither. Use vdcs, unseen, camera or an operator such as rain, or see it "
            "on a task with `allweather preview`."
        )
    stay_seconds = float(stay_seconds)
    # The sequences of one frame so far whose operator needs an earlier frame, with its name.
    unchanged: dict[str, str] = {}

    def make_map(name: str) -> FrameMap:
        stream_seed = seed
        if name:  # 48 bits, because many readers of JSON round longer integers
            stream_seed = derive_seed(seed, "file", os.fsencode(name).hex()) % 2**48
        stream = Stream(chosen, stream_seed, fixed_pixels=fixed_pixels, mean_stay=stay_seconds)

        def corrupt(frame: np.ndarray, seconds: float) -> tuple[np.ndarray, Mapping[str, Any]]:
            is_first = not stream.modes
            result = stream(frame, duration=seconds)
            unchanged.pop(name, None)
            for mode in stream.modes:
                if is_first and mode.operator.needs_sequence:
                    unchanged[name] = mode.corruption
            return result, {
                "corruption": stream.corruption,
                "severity": stream.severity,
                "severities": [mode.severity for mode in stream.modes],
                "stream_seed": stream_seed,
            }

        return corrupt

    def warn_if_unchanged() -> None:
        if unchanged:
            name, corruption = next(iter(unchanged.items()))
            log.warning(
                "%s changed nothing in %s: a single image has no earlier frame to repeat. "
                "Give a video, or a folder of frames with --fps.",
                corruption,
                f"{len(unchanged)} files" if len(unchanged) > 1 else name or source,
            )

    settings = {
        "suite": chosen.name,
        "suite_hash": chosen.hash(fixed_pixels),
        "seed": seed,
        "stay_seconds": stay_seconds,
    }
    if code := chosen.code:
        settings["suite_code"] = code
    endings = {"video_ending": video_ending, "image_ending": image_ending}
    if dataset := dataset_to_rewrite(source, cameras, fps, white=white, **endings):
        return DatasetMapper(dataset, Path(out), make_map, settings, compact, overwrite, not code)
    files = FilePlan(source, out, fps, video_ending, image_ending, compact, overwrite, white)
    return Mapper(files, make_map, settings, warn_if_unchanged, "suite_code" if code else None)


def run(plan: Mapper | DatasetMapper) -> Outcome:
    return plan.run()


corrupt_files = command(resolve, run)
