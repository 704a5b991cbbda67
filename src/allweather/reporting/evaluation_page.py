"""`report.html`: one file that needs no other."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from allweather.core.files import write_text
from allweather.core.progress import progress
from allweather.corruptions.generator import GeneratedClips
from allweather.corruptions.operators import UNSEEN
from allweather.corruptions.suites import get_suite
from allweather.evaluation.protocol import Protocol
from allweather.evaluation.severity import Sweep, worst_episode
from allweather.evaluation.statistics import Score
from allweather.evaluation.verdict import (
    columns,
    measure,
    number_style,
    sweep_table,
    table,
    verdict,
)
from allweather.media.clips import write_clip, write_picture
from allweather.reporting.charts import confidence_chart, returns_chart, sweep_chart
from allweather.reporting.clips import Comparison, Footage, film
from allweather.reporting.pages import data_uri, render

CLIP_STEPS = 160
CLIP_PIXELS = 2**25  # large frames get a shorter clip, as footage is held in memory
MAX_CLIPS = 8


def write_report(
    path: Path,
    protocol: Protocol,
    scores: Sequence[Score],
    sweeps: Sequence[Sweep],
    facts: Mapping[str, Any],
    video: bool,
) -> None:
    """Writes the verdict, a table, a chart, a clip of each suite, and how it was all measured."""
    suites = list(dict.fromkeys(score.suite for score in scores))
    most_steps = max(CLIP_PIXELS // math.prod(facts["size"]), 1)
    steps, filmed = min(CLIP_STEPS, most_steps), suites[1 : 1 + MAX_CLIPS] or suites
    clips, swept = [], None
    with progress("Filming", len(filmed) + 3 * bool(sweeps)) as bar:
        clean = film(protocol, protocol.condition("clean"), steps)
        for suite in filmed:
            clips.append(_clip(protocol, suite, clean, steps, video))
            bar.advance()
        if sweeps:
            worst = worst_episode(sweeps)
            clean = film(protocol, protocol.condition("clean"), most_steps, worst.episode)
            swept = {
                "chart": data_uri("image/svg+xml", sweep_chart(sweeps, scores[0].mean.value)),
                "table": sweep_table(sweeps),
                "worst": worst,
                "score": format(worst.total_reward, number_style(scores)),
                "clip": _clip(protocol, worst.suite, clean, most_steps, video),
            }
    page = render(
        "evaluation.html.jinja",
        protocol=protocol,
        facts=facts,
        episodes=len(scores[0].returns),
        verdict=verdict(scores, sweeps),
        notes=_notes(protocol, suites),
        columns=columns(scores),
        clean=scores[0],
        measure=measure(scores[0]),
        table=table(scores),
        chart=data_uri("image/svg+xml", returns_chart(scores)),
        clips=clips,
        swept=swept,
        suites=suites,
    )
    write_text(path, page)


def _clip(
    protocol: Protocol, suite: str, clean: Footage, steps: int, video: bool
) -> dict[str, Any]:
    """Films a comparison. Its pictures stream into the video, and the last is its poster."""
    comparison = Comparison(protocol, suite, clean, steps)
    last = len(comparison) - 1
    clip: dict[str, Any] = {"suite": suite, "steps": last, "video": None, "confidence": None}
    if comparison.outputs is not None and comparison.outputs.confidence is not None:
        corruptions = comparison.behind["corruptions"].tolist()
        chart = confidence_chart(comparison.outputs.confidence, corruptions)
        clip["confidence"] = data_uri("image/svg+xml", chart)
    with tempfile.TemporaryDirectory() as folder:
        still, movie = Path(folder, "still.png"), Path(folder, "clip.mp4")
        if video:
            write_clip(movie, comparison, clean.fps)
            clip["video"] = data_uri("video/mp4", movie.read_bytes())
        write_picture(still, comparison.picture(last))
        return clip | {"still": data_uri("image/png", still.read_bytes())}


def _notes(protocol: Protocol, suites: Sequence[str]) -> list[str]:
    """Says which of the scores cannot be set beside published ones."""
    notes = []
    if isinstance(protocol.clips, GeneratedClips):
        notes.append(
            "The backgrounds are the built-in generated ones, so these scores do not compare with "
            "published video scores."
        )
    if any(mode.operator in UNSEEN for suite in suites for mode in get_suite(suite).modes):
        notes.append(
            "The paper gives no parameters for its unseen corruptions. These are allweather's, so "
            "their scores do not compare with the paper's."
        )
    return notes
