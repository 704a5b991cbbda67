"""`preview`: a contact sheet or a clip of a suite, or a gallery of every suite."""

import functools
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import numpy as np
from annotated_types import Interval

from allweather.adapter.runtime import Adapter
from allweather.core.bounds import Natural, checked
from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath, check_replaceable, claimed, write_text
from allweather.core.imports import require
from allweather.core.machine import check_fits
from allweather.core.progress import progress
from allweather.core.provenance import COMMAND
from allweather.corruptions.operators import OPERATORS
from allweather.corruptions.suites import SUITES, get_suite, suite_names
from allweather.envs.external.task import Preprocess
from allweather.envs.make import TaskSource, find_task
from allweather.envs.registry import simulator_name
from allweather.envs.simulator import RenderMode, Scene
from allweather.envs.task import EnvConfig, frame_size, task_clips
from allweather.evaluation.film import compared, shoot, side_by_side
from allweather.evaluation.protocol import Condition, Protocol, plan_protocol
from allweather.media.panels import (
    ANIMATIONS,
    PICTURES,
    VIDEOS,
    grid,
    panel,
    write_clip,
    write_picture,
)
from allweather.policies.load import PolicySource, load_policy
from allweather.workflows.command import command

log = logging.getLogger(__name__)

SHEET_PANELS, COLUMNS = 24, 6
STRIP_FRAMES = 6
SAMPLE = ("clean", "vdcs", "color-hard", "video-hard", "video-hard+vdcs")


@dataclass(frozen=True)
class Plan:
    """A preview of `suites`, and for a gallery of `others` tasks. The rest is `preview`'s."""

    protocol: Protocol
    suites: Sequence[str]
    others: Sequence[Protocol]
    out: Path
    steps: int
    raw: bool
    overwrite: bool


@checked
def resolve(
    task: TaskSource = "walker-walk",
    suite: str = "vdcs",
    out: StrPath = "preview.png",
    *,
    policy: PolicySource = "random",
    adapter: StrPath | Adapter | None = None,
    steps: Annotated[int, Interval(ge=1, le=1000)] = 120,
    seed: Natural = 0,
    scene: Scene | None = None,
    size: int | None = None,
    render: RenderMode = "fast",
    backgrounds: StrPath | None = None,
    raw: bool = False,
    also: Sequence[str] = (),
    overwrite: bool = False,
    vecnormalize: StrPath | None = None,
    preprocess: Preprocess | None = None,
    trust: bool = False,
    stochastic: bool = False,
    **env_options: Any,
) -> Plan:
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
        vecnormalize: The VecNormalize file of an SB3 zip.
        preprocess: Your own wrappers, as module:function from environment to environment. They
            come after the corruption and the adapter, which then work on the camera's own frames.
        trust: Lets an SB3 file build objects outside the allowed set, which can run any code.
        stochastic: Samples an SB3 policy's actions.
        **env_options: For your own environment, the fields of `EnvOptions`.
    """
    path = Path(out)
    suffix = path.suffix.lower()
    if suite != "all":
        check_choice("file suffix", suffix, [*PICTURES, *VIDEOS, *ANIMATIONS])
    elif suffix != ".md" or adapter or raw:
        raise InputError("A gallery is a Markdown page, with no adapter. Pass --out gallery.md.")
    if also and suite != "all":
        raise InputError("`also` adds tasks to a gallery. Pass --suite all, or leave it out.")
    check_replaceable(path, overwrite)
    if suffix in VIDEOS:
        require("av", "Video", "write a .webp")
    if raw and (adapter or suffix in PICTURES):
        raise InputError("A raw preview is a clip with no adapter. Write a .mkv, for instance.")
    suites = [*SUITES, "video-hard+vdcs", *OPERATORS] if suite == "all" else suite_names(suite)
    task = find_task(task, env_options, preprocess)
    # The policy's module may register a suite.
    policy = load_policy(policy, task, "cpu", vecnormalize, trust=trust, stochastic=stochastic)
    clips = task_clips(task.name, suites, backgrounds, "test")
    env = EnvConfig(size=frame_size(size), render=render, clips=clips)
    protocol = plan_protocol(task, policy, adapter, env, suites=suites, scene=scene, seed=seed)
    if suite == "all":
        suites = [name for name in suites if _possible(protocol, name)]
    else:
        pixels = math.prod(protocol.task.size) * (25 if adapter else 6)
        check_fits("The footage", steps * pixels, "Ask for fewer steps.")
    tasks = [find_task(simulator_name(n)) for n in ([also] if isinstance(also, str) else also)]
    others = [plan_protocol(one, "random", None, seed=seed, suites=SAMPLE) for one in tasks]
    return Plan(protocol, suites, others, path, steps, raw, overwrite)


def run(plan: Plan) -> Path:
    with claimed(plan.out, plan.overwrite):
        plan.protocol.try_out(plan.suites)
        if plan.out.suffix.lower() == ".md":
            _write_gallery(plan)
        else:
            _write_one(plan, plan.suites[0])
    log.info("Saved %s.", plan.out)
    return plan.out


preview = command(resolve, run)


def _write_one(plan: Plan, suite: str) -> None:
    protocol, is_still = plan.protocol, plan.out.suffix.lower() in PICTURES
    pictures: Iterable[np.ndarray]
    if protocol.adapter:
        shown = compared(protocol, suite).items()
        pictures = side_by_side({title: shoot(protocol, c, plan.steps) for title, c in shown})
    else:
        film = shoot(protocol, protocol.condition(suite), plan.steps)
        frames, captions = film.columns["frames"], film.columns["captions"]
        width = max(168 if is_still else 336, min(frames.shape[2], 1024))
        if is_still:
            count = min(SHEET_PANELS, len(frames))
            steps = np.linspace(0, len(frames) - 1, count).round().astype(int)
            sheet = [panel(frames[t], str(captions[t]), width) for t in steps]
            pictures = [grid([sheet[i : i + COLUMNS] for i in range(0, count, COLUMNS)])]
        else:
            panels = (panel(f, str(c), width) for f, c in zip(frames, captions, strict=True))
            pictures = frames if plan.raw else (grid([[one]]) for one in panels)
    if is_still:
        write_picture(plan.out, list(pictures)[-1])
    else:
        write_clip(plan.out, pictures, protocol.task.fps(protocol.config))


def _possible(protocol: Protocol, suite: str) -> bool:
    """Whether a task can be shown under a suite. Only a simulator can be repainted."""
    config = protocol.env_config(protocol.condition(suite))
    if config.swaps_background:
        return protocol.task.has_masks(config)
    return config.suite.scene is None or protocol.task.has_state


def _write_gallery(plan: Plan) -> None:
    """Writes the page, and its pictures in a folder beside it that has its name."""
    path, protocol, others = plan.out, plan.protocol, plan.others
    strips = {suite: functools.partial(_strip, protocol, suite) for suite in plan.suites}
    strips |= {other.task.name: functools.partial(_task_strip, other) for other in others}
    pictures = {title: path.with_suffix("") / f"{title}.jpg" for title in strips}
    for picture in pictures.values():
        check_replaceable(picture, plan.overwrite)
    shown = f"Every suite on {protocol.task.name}{', and then other tasks' if others else ''}"
    lines = ["# Gallery", "", f"{shown}, as this command draws it:"]
    lines += ["", "```sh", COMMAND.get(), "```"]
    with progress("Drawing the gallery", len(strips)) as bar:
        for title, picture in pictures.items():
            strip, caption = strips[title]()
            write_picture(picture, strip)
            link = quote(picture.relative_to(path.parent).as_posix())
            lines += ["", f"## {title}", "", f"![{title}: {caption}]({link})", "", f"{caption}."]
            bar.advance()
    write_text(path, "\n".join(lines) + "\n")


def _task_strip(protocol: Protocol) -> tuple[np.ndarray, str]:
    """Shows one moment of a task in both scenes and under a few suites."""
    shown = {"foreground": Condition("clean", False, "foreground")}
    shown |= {suite: Condition(suite, False, "full") for suite in SAMPLE}
    panels = [
        panel(shoot(protocol, condition, 8).columns["frames"][-1], name)
        for name, condition in shown.items()
    ]
    return grid([panels]), "One moment, in the foreground scene and under five suites"


def _strip(protocol: Protocol, name: str) -> tuple[np.ndarray, str]:
    """Shows several episodes of a suite that varies between them, and else one episode."""
    suite = get_suite(name)
    condition = protocol.condition(name)
    if suite.scene or len(suite.modes) > 1:
        runs = [shoot(protocol, condition, 8, number).columns for number in range(STRIP_FRAMES)]
        shots = [(run["frames"][-1], run["captions"][-1]) for run in runs]
        caption = f"One frame of each of {STRIP_FRAMES} episodes"
    else:
        gap = 1 if any(mode.operator.moves for mode in suite.modes) else 4
        run = shoot(protocol, condition, gap * STRIP_FRAMES).columns
        gap = min(gap, len(run["frames"]) - 1)  # the episode may end sooner
        shots = list(zip(run["frames"][gap::gap], run["captions"][gap::gap], strict=True))
        caption = "Consecutive frames" if gap == 1 else f"One episode, every {gap} steps"
    return grid([[panel(frame, str(text)) for frame, text in shots]]), caption
