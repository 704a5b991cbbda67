"""`preview`: a contact sheet or a clip of a suite."""

import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from allweather.adapter.runtime import Adapter
from allweather.core.errors import InputError, check_choice, check_int
from allweather.core.files import StrPath, check_replaceable
from allweather.core.memory import check_fits
from allweather.corruptions.suites import suite_names
from allweather.envs.external.task import TaskSource, resolve_task
from allweather.envs.simulator import RenderMode, Scene
from allweather.envs.tasks import task_name
from allweather.evaluation.planning import plan
from allweather.evaluation.protocol import Protocol
from allweather.media import clips as media
from allweather.media.panels import grid, panel
from allweather.policies.load import PolicySource
from allweather.reporting.clips import Comparison, film
from allweather.workflows.gallery import SAMPLE, all_suites, write_gallery

log = logging.getLogger(__name__)

SHEET_ROWS, SHEET_COLUMNS = 4, 6
MAX_STEPS = 1000


def preview(
    task: TaskSource = "walker-walk",
    suite: str = "vdcs",
    out: StrPath = "preview.png",
    *,
    policy: PolicySource = "random",
    adapter: StrPath | Adapter | None = None,
    steps: int = 120,
    seed: int = 0,
    scene: Scene | None = None,
    size: int | None = None,
    render: RenderMode = "fast",
    backgrounds: StrPath | None = None,
    raw: bool = False,
    also: Sequence[str] = (),
    overwrite: bool = False,
    vecnormalize: StrPath | None = None,
    **env_options: Any,
) -> Path:
    """Draws a suite as a contact sheet or a clip, captioned with the active corruption.

    Args:
        task: A task such as walker-walk, a Gymnasium id, or module:factory.
        suite: Such as vdcs, rain@0.9 or video-hard+vdcs; or all, for a gallery of every suite.
        out: A .png or .jpg gives a contact sheet; .mp4, .mkv, .webp or .gif gives a clip. A
            gallery is a .md page, with its pictures in a folder of the same name.
        policy: Who acts: random, reference, a run folder, a file, an SB3 zip, or module:name.
        adapter: Makes the clip a comparison, without and with this adapter.
        steps: How many agent steps to cover, up to 1000.
        seed: The episode is the first of an evaluation with this seed.
        scene: full or foreground. The default is the policy's own, or else full.
        size: The side of a frame, for a policy that has no size of its own.
        render: fast or exact.
        backgrounds: A folder of clips, for a video suite. The default is generated scenes.
        raw: Writes the observations alone, at their own size. As .mkv, that is lossless.
        also: More registered tasks, of which a gallery shows a strip each.
        overwrite: Replaces the file if it exists.
        vecnormalize: The VecNormalize file of an SB3 zip. Both are unpickled, so trust them.
        **env_options: For your own environment, the fields of `EnvOptions`.

    Returns:
        The file.
    """
    path = Path(out)
    ending = path.suffix.lower()
    if suite != "all":
        check_choice("file ending", ending, [*media.PICTURES, *media.VIDEOS, *media.ANIMATIONS])
    elif ending != ".md" or adapter or raw:
        raise InputError("A gallery is a Markdown page, with no adapter. Pass --out gallery.md.")
    if also and suite != "all":
        raise InputError("`also` adds tasks to a gallery. Pass --suite all, or leave it out.")
    check_replaceable(path, overwrite)
    check_int("steps", steps, 1, MAX_STEPS)
    task = resolve_task(task, env_options)
    suites = all_suites(task) if suite == "all" else suite_names(suite)
    if ending in media.VIDEOS:
        media.check_video_support("write a .webp")
    if raw and (adapter or ending in media.PICTURES):
        raise InputError("A raw preview is a clip with no adapter. Write a .mkv, for instance.")
    protocol = plan(
        task,
        policy,
        adapter,
        scene=scene,
        size=size,
        render=render,
        seed=seed,
        device="cpu",
        suites=suites,
        backgrounds=backgrounds,
        vecnormalize=vecnormalize,
    )
    if suite == "all":
        names = map(task_name, [also] if isinstance(also, str) else also)
        others = [plan(name, "random", None, seed=seed, suites=SAMPLE) for name in names]
        write_gallery(path, protocol, suites, overwrite, others)
    else:
        _write_one(path, protocol, suites[0], steps, raw)
    log.info("Saved %s.", path)
    return path


def _write_one(path: Path, protocol: Protocol, suite: str, steps: int, raw: bool) -> None:
    ending, adapter = path.suffix.lower(), protocol.adapter
    pixels = math.prod(protocol.size or ())
    check_fits("The footage", steps * pixels * (25 if adapter else 6), "Ask for fewer steps.")

    pictures: Iterable[np.ndarray]
    if adapter:
        footage = film(protocol, protocol.condition("clean"), steps)
        pictures = Comparison(protocol, suite, footage, steps)
    else:
        footage = film(protocol, protocol.condition(suite), steps)
        frames, captions = footage.columns["frames"], footage.columns["captions"]
        width = max(168 if ending in media.PICTURES else 336, min(frames.shape[2], 1024))
        panels = (panel(f, str(c), width) for f, c in zip(frames, captions, strict=True))
        if ending in media.PICTURES:
            pictures = [_sheet(list(panels))]
        else:
            pictures = frames if raw else (grid([[one]]) for one in panels)
    if ending in media.PICTURES:
        media.write_picture(path, list(pictures)[-1])
    else:
        media.write_clip(path, pictures, footage.fps)


def _sheet(panels: list[np.ndarray]) -> np.ndarray:
    """Lays out evenly spaced panels, in reading order."""
    count = min(SHEET_ROWS * SHEET_COLUMNS, len(panels))
    chosen = [panels[i] for i in np.linspace(0, len(panels) - 1, count).round().astype(int)]
    return grid([chosen[i : i + SHEET_COLUMNS] for i in range(0, count, SHEET_COLUMNS)])
