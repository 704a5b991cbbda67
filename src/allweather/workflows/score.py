"""`score`: how well an adapter repairs footage, where there is no policy to ask."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from annotated_types import Interval

from allweather.adapter.runtime import Adapter, Scale
from allweather.compute.devices import describe_device, pick_device
from allweather.core.bounds import Count, Natural, checked
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.suites import suite_names
from allweather.evaluation.footage import FRAMES, FootageProtocol, list_conditions, write_scores
from allweather.media.frames import MAX_SIDE, MIN_SIDE
from allweather.media.recordings import Span, find_recordings
from allweather.reporting.footage_page import OUTPUTS, FootageScores, write_footage_page
from allweather.workflows.command import command


@dataclass(frozen=True)
class Plan:
    protocol: FootageProtocol
    device: torch.device
    out: Path


@checked
def resolve(
    videos: StrPath,
    adapter: StrPath | Adapter,
    out: StrPath,
    *,
    suites: Sequence[str] = ("vdcs",),
    start: Natural = 0,
    frames: Count = FRAMES,
    size: Annotated[int, Interval(ge=MIN_SIDE, le=MAX_SIDE)] | None = None,
    scale: Scale | None = None,
    seed: Natural = 0,
    device: str = "auto",
    task: str | None = None,
) -> Plan:
    """Corrupts clean footage, repairs it as `restore` does, and reports PSNR, SSIM and flicker.

    Args:
        videos: Clean footage: a video, a frame folder, or a folder of either.
        adapter: A run folder, a file, a shipped adapter's name or module:callable.
        out: The folder for `scores.jsonl` and `report.html`.
        suites: The corruptions. Each of a suite's operators is scored, and clean frames too.
        start: The first frame of each recording to use, to pass over what the adapter learnt from.
        frames: How many frames to score under each operator, in short runs spread evenly.
        size: Scales the footage down to this short side first. The default is its own size.
        scale: As in `restore`.
        seed: Fixes the corruption. Adapters scored with the same options meet the same frames.
        device: auto, cpu, cuda or cuda:N.
        task: Picks the mask head of an adapter that has one for each task.

    Returns:
        The rows of `scores.jsonl`, the verdict and the report's path.
    """
    suites = suite_names(suites)
    list_conditions(suites)
    if not isinstance(adapter, Adapter):
        adapter = Adapter.load(adapter, "restored", device, task)
    recordings = find_recordings(Path(videos))
    check_outside(Path(out), Path(videos))
    spans = [Span(each, start, each.length) for each in recordings if each.length > start]
    if not spans:
        last = max(recording.length for recording in recordings) - 1
        raise InputError(f"--start is {start}, past the last frame of {videos}, {last}. Lower it.")
    protocol = FootageProtocol(spans, adapter, suites, seed, size, frames, scale and float(scale))
    return Plan(protocol, pick_device(device), Path(out))


def run(plan: Plan) -> FootageScores:
    facts = provenance(describe_device(plan.device), seed=plan.protocol.seed)
    config = plan.protocol.settings() | {"suites": plan.protocol.suites}
    with open_run(plan.out, "score", config, facts, OUTPUTS, resumable=False):
        write_scores(plan.out, plan.protocol, facts)
        return write_footage_page(plan.out)


score = command(resolve, run)


def check_outside(out: Path, videos: Path) -> None:
    """Refuses an output folder that the next search of `videos` would take for footage."""
    if out.resolve().is_relative_to(videos.resolve()):
        raise InputError(
            f"The output, {out}, is within the footage, {videos}. Choose a folder outside it."
        )
