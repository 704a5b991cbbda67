"""`report.html`: one file that needs no other."""

import base64
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from allweather.core.files import write_text
from allweather.core.media import write_clip, write_picture
from allweather.core.progress import progress
from allweather.evaluation.chart import returns_chart
from allweather.evaluation.clips import comparison, film
from allweather.evaluation.protocol import Condition, Protocol
from allweather.evaluation.statistics import Score
from allweather.evaluation.verdict import COLUMNS, table, verdict

CLIP_STEPS = 160
CLIP_PIXELS = 2**25  # large frames get a shorter clip, as footage is held in memory
MAX_CLIPS = 8


def write_report(
    path: Path, protocol: Protocol, scores: Sequence[Score], facts: Mapping[str, Any], video: bool
) -> None:
    """Writes the verdict, a table, a chart, a clip of each suite, and how it was all measured."""
    suites = list(dict.fromkeys(score.suite for score in scores))
    steps = min(CLIP_STEPS, CLIP_PIXELS // math.prod(facts["size"]))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("allweather.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html.jinja").render(
        protocol=protocol,
        facts=facts,
        episodes=len(scores[0].returns),
        verdict=verdict(scores),
        columns=COLUMNS,
        table=table(scores),
        chart=_data_uri("image/svg+xml", returns_chart(scores)),
        clips=_clips(protocol, suites[1 : 1 + MAX_CLIPS] or suites, steps, video),
        suites=suites,
    )
    write_text(path, page)


def _clips(
    protocol: Protocol, suites: Sequence[str], steps: int, video: bool
) -> list[dict[str, Any]]:
    clips = []
    with tempfile.TemporaryDirectory() as folder, progress("Filming", len(suites)) as bar:
        still, movie = Path(folder, "still.png"), Path(folder, "clip.mp4")
        clean = film(protocol, Condition("clean", False), steps)
        for suite in suites:
            pictures = list(comparison(protocol, suite, clean, steps))
            write_picture(still, pictures[-1])
            clip = {"suite": suite, "steps": len(pictures) - 1, "video": None}
            clip["still"] = _data_uri("image/png", still.read_bytes())
            if video:
                write_clip(movie, pictures, clean.fps)
                clip["video"] = _data_uri("video/mp4", movie.read_bytes())
            clips.append(clip)
            bar.advance()
    return clips


def _data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
