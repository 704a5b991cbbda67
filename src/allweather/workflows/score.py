"""`score`: how well an adapter repairs footage, where there is no policy to ask."""

from collections.abc import Sequence
from pathlib import Path

from allweather.adapter.runtime import Adapter
from allweather.compute.devices import describe_device, pick_device
from allweather.core.errors import InputError, check_int
from allweather.core.files import StrPath
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.suites import suite_names
from allweather.evaluation.footage import FRAMES, Trial, list_conditions
from allweather.media.frames import MAX_SIDE, MIN_SIDE
from allweather.media.recordings import Span, find_recordings
from allweather.reporting.footage_page import OUTPUTS, FootageScores, write_scores


def score(
    videos: StrPath,
    adapter: StrPath | Adapter,
    out: StrPath,
    *,
    suites: Sequence[str] = ("vdcs",),
    start: int = 0,
    frames: int = FRAMES,
    size: int | None = None,
    scale: float | None = None,
    seed: int = 0,
    device: str = "auto",
    task: str | None = None,
) -> FootageScores:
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
    start, seed = check_int("start", start, 0), check_int("seed", seed, 0)
    frames = check_int("frames", frames, 1)
    size = size if size is None else check_int("size", size, MIN_SIDE, MAX_SIDE)
    suites = suite_names(suites)
    list_conditions(suites)
    if not isinstance(adapter, Adapter):
        adapter = Adapter.load(adapter, "restored", device, task)
    adapter = adapter.with_output("restored").with_scale(scale)
    scale = scale and float(scale)
    recordings = find_recordings(Path(videos))
    check_outside(Path(out), Path(videos))
    spans = [Span(each, start, each.length) for each in recordings if each.length > start]
    if not spans:
        last = max(recording.length for recording in recordings) - 1
        raise InputError(f"--start is {start}, past the last frame of {videos}, {last}. Lower it.")
    trial = Trial(spans, adapter, suites, seed, size, frames, scale)
    facts = provenance(describe_device(pick_device(device)), seed=seed)
    with open_run(out, "score", trial.settings(), facts, OUTPUTS, resumable=False) as run:
        return write_scores(run.path, trial, facts)


def check_outside(out: Path, videos: Path) -> None:
    """Refuses an output folder that the next search of `videos` would take for footage."""
    if out.resolve().is_relative_to(videos.resolve()):
        raise InputError(
            f"The output, {out}, is within the footage, {videos}. Choose a folder outside it."
        )
