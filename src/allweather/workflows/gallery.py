"""The gallery: a Markdown page with a strip of frames for every suite."""

import functools
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from allweather.core.files import check_replaceable, write_text
from allweather.core.progress import progress
from allweather.core.provenance import COMMAND
from allweather.corruptions.operators import OPERATORS
from allweather.corruptions.suites import SUITES, get_suite
from allweather.evaluation.film import shoot
from allweather.evaluation.protocol import Condition, Protocol
from allweather.media.panels import grid, panel, write_picture

FRAMES = 6
SAMPLE = ("clean", "vdcs", "color-hard", "video-hard", "video-hard+vdcs")


def all_suites() -> list[str]:
    """Every registered suite, one that joins two, and every operator."""
    return [*SUITES, "video-hard+vdcs", *OPERATORS]


def possible(protocol: Protocol, suite: str) -> bool:
    """Whether a task can be shown under a suite. Only a simulator can be repainted."""
    config = protocol.env_config(protocol.condition(suite))
    if config.swaps_background:
        return protocol.task.has_masks(config)
    return config.suite.scene is None or protocol.task.has_state


def write_gallery(
    path: Path,
    protocol: Protocol,
    suites: Sequence[str],
    overwrite: bool,
    others: Sequence[Protocol] = (),
) -> None:
    """Writes the page, and its pictures in a folder beside it that has its name."""
    strips = {suite: functools.partial(_strip, protocol, suite) for suite in suites}
    strips |= {other.task.name: functools.partial(_task_strip, other) for other in others}
    pictures = {title: path.with_suffix("") / f"{title}.jpg" for title in strips}
    for picture in pictures.values():
        check_replaceable(picture, overwrite)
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
        runs = [shoot(protocol, condition, 8, number).columns for number in range(FRAMES)]
        shots = [(run["frames"][-1], run["captions"][-1]) for run in runs]
        caption = f"One frame of each of {FRAMES} episodes"
    else:
        gap = 1 if any(mode.operator.moves for mode in suite.modes) else 4
        run = shoot(protocol, condition, gap * FRAMES).columns
        gap = min(gap, len(run["frames"]) - 1)  # the episode may end sooner
        shots = list(zip(run["frames"][gap::gap], run["captions"][gap::gap], strict=True))
        caption = "Consecutive frames" if gap == 1 else f"One episode, every {gap} steps"
    return grid([[panel(frame, str(text)) for frame, text in shots]]), caption
