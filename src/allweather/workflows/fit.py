"""`fit`: training an adapter on episode files or on recordings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from allweather.adapter.runtime import FILE_NAME, Adapter, Output
from allweather.compute.devices import describe_device, pick_device
from allweather.core.errors import InputError, check_choice, check_int, check_range
from allweather.core.files import StrPath
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.suites import get_suite, suite_names
from allweather.data.episodes import EpisodeFile
from allweather.evaluation.footage import Trial
from allweather.fitting import recordings as footage
from allweather.fitting.loop import MAX_MINUTES, fit_adapter
from allweather.fitting.masks import MOTION, ImportedMasks, Masks, MotionMasks
from allweather.fitting.start import resolve_recipe
from allweather.media.frames import MAX_SIDE, MIN_SIDE
from allweather.media.recordings import digest, find_recordings
from allweather.reporting.footage_page import OUTPUTS, write_scores
from allweather.workflows.score import check_outside

SIZE = 128
MAX_FRAMES = 2000


def fit(
    data: StrPath | Sequence[StrPath] | None = None,
    out: StrPath | None = None,
    *,
    videos: StrPath | None = None,
    masks: StrPath | None = None,
    size: int = SIZE,
    max_frames: int = MAX_FRAMES,
    minutes: float | None = None,
    suites: Sequence[str] = ("vdcs",),
    backgrounds: StrPath | None = None,
    preset: str = "compact",
    output: Output | None = None,
    seed: int = 0,
    device: str = "auto",
    **settings: Any,
) -> Path:
    """Trains an adapter on collected frames or on clean footage. The same call resumes it.

    Args:
        data: Episode files from `collect`, all of one frame size.
        out: The run folder, for the adapter, `metrics.jsonl` and the picture panels. Required.
        videos: Clean footage, in place of `data`: a video, a frame folder, or a folder of either.
            A part is held out, and scored in `report.html` and `scores.jsonl`.
        masks: For `videos`: a parallel folder of mask videos or frame folders, or "motion" for a
            fixed camera. Without masks only the repair is trained.
        size: For `videos`: the short side that frames are scaled down to.
        max_frames: For `videos`: the most frames to learn from. They are spread evenly.
        minutes: A budget in time for the training, in place of one in steps.
        suites: The corruptions to learn. Clean frames are always among them.
        backgrounds: A folder of clips for video suites, of which only the training split is
            used. The default is generated scenes.
        preset: The shape and the recipe: compact or paper.
        output: What the adapter gives unless told otherwise. The default is foreground for a
            simulator's frames with masks, and otherwise restored.
        seed: Fixes the initial weights, the split and the batches.
        device: auto, cpu, cuda or cuda:N.
        **settings: Departures from the preset, such as `steps` or `experts`.

    Returns:
        The adapter's file.
    """
    if out is None:
        raise InputError("Name the run folder with --out.")
    options: dict[str, Any] = {
        "minutes": minutes,
        "suites": suite_names(suites),
        "backgrounds": backgrounds,
        "preset": preset,
        "seed": seed,
        "device": device,
    }
    if videos is not None and data is None:
        options["output"] = output or "restored"
        return _fit_footage(Path(videos), Path(out), masks, size, max_frames, options, settings)
    if data is None or videos is not None:
        raise InputError("Give either --data, from `allweather collect`, or --videos.")
    if (masks, size, max_frames) != (None, SIZE, MAX_FRAMES):
        raise InputError("--masks, --size and --max-frames are for --videos. Drop them.")
    paths = [data] if isinstance(data, str | os.PathLike) else data
    files = (EpisodeFile(Path(path)) for path in paths)
    simulated = all("masks" in file.shapes and "recordings" not in file.header for file in files)
    options["output"] = output or ("foreground" if simulated else "restored")
    return fit_adapter(data, out, **options, **settings)


def _fit_footage(
    videos: Path,
    out: Path,
    source: StrPath | None,
    side: int,
    max_frames: int,
    options: dict[str, Any],
    settings: dict[str, Any],
) -> Path:
    """Samples the footage into `frames.h5`, fits on that, and scores the held-out part."""
    side = check_int("size", side, MIN_SIDE, MAX_SIDE)
    max_frames, seed = check_int("max_frames", max_frames, 2), check_int("seed", options["seed"], 0)
    recipe = resolve_recipe(options["preset"], settings, quiet=True)
    if source is None:
        recipe.check_without_masks()
    plain = _check_options(options, has_masks=source is not None)
    facts = provenance(describe_device(pick_device(options["device"])), seed=seed)
    imported = None if source is None or source == MOTION else Path(source)
    recordings = find_recordings(videos, apart_from=imported)
    check_outside(out, videos)
    masks: Masks | None = MotionMasks(side) if source == MOTION else None
    if imported:
        masks = ImportedMasks(imported, recordings)
    training, held_out = footage.split(recordings, seed)
    size = footage.working_size(training, side)

    config = {
        "footage": digest(recording.hash for recording in recordings),
        "masks": masks and masks.identity,
        "size": size,
        "max_frames": max_frames,
        "seed": seed,
    }
    frames = out / "frames.h5"
    outputs = (frames.name, "config.json", FILE_NAME, *OUTPUTS)
    with open_run(out, "footage", config, facts, outputs, "footage.json") as run:
        if not frames.exists():
            header = {"provenance": facts}
            try:
                footage.write_frames(frames, training, held_out, size, max_frames, masks, header)
            except InputError:
                if not (out / "config.json").exists():  # the fix may reuse this folder
                    (out / "footage.json").unlink()
                raise
        settings["foreground_share"] = 0  # footage has only the full scene
        path = fit_adapter(frames, out, **options, **settings)
        if not all((out / name).exists() for name in OUTPUTS):
            adapter = Adapter.load(out, "restored", options["device"])
            trial = Trial(held_out, adapter, plain, seed, min(size), fixed=recipe.fixed_pixels)
            write_scores(run.path, trial, facts, training)
    return path


def _check_options(options: dict[str, Any], has_masks: bool) -> list[str]:
    """Refuses bad options before footage is decoded. Returns the suites that can be scored."""
    if options["minutes"] is not None:
        check_range("minutes", options["minutes"], 0.001, MAX_MINUTES)
    check_choice("output", options["output"], get_args(Output))
    scenic = [name for name in options["suites"] if get_suite(name).scene]
    if not has_masks and (scenic or options["output"] != "restored"):
        needs = f"The suite {scenic[0]}" if scenic else f"The {options['output']} output"
        raise InputError(f"{needs} needs masks. Give --masks, as a folder or as motion.")
    return [name for name in options["suites"] if name not in scenic] or ["vdcs"]
