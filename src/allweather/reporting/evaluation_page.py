"""An evaluation's stored files as `report.html`."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from allweather.core.progress import progress
from allweather.evaluation.film import WIDTH, Film, side_by_side
from allweather.evaluation.intervals import Estimate
from allweather.evaluation.latency import Latency
from allweather.evaluation.outcome import Evaluation
from allweather.evaluation.results import FILMS
from allweather.evaluation.statistics import Score
from allweather.evaluation.verdict import format_interval, measure, number_style
from allweather.media.panels import write_clip, write_picture
from allweather.reporting.evaluation_charts import confidence_chart, returns_chart, sweep_chart
from allweather.reporting.evaluation_faults import rank_suites, rank_sweeps, rank_within_suites
from allweather.reporting.pages import embed, write_page
from allweather.reporting.tables import Entry, Table

_INTERVAL = "95% interval"
_MAX_FPS = 60  # what a screen shows
_SLIDES_FPS = 4  # for a film that has lost so many steps that it would be slower


def write_evaluation_page(folder: Path) -> Path:
    """Writes the decision, the faults, the latency, the scores, clips, and how it was measured."""
    results = Evaluation.read(folder)
    scores, sweeps, design, about = results.scores, results.sweeps, results.design, results.about
    clips = []
    with progress("Making the report", len(about["clips"])) as bar:
        for clip in about["clips"]:
            clips.append(clip | _clip(folder, clip, design.video))
            bar.advance()
    latency = about["latency"] and Latency(**about["latency"])
    tabled = results.rows[: design.tabled * design.episodes]
    return write_page(
        folder,
        "evaluation.html.jinja",
        **vars(results),
        first=tabled[0],
        adapted=next((row for row in tabled if row["adapter"]), None),
        backgrounds=next((row for row in tabled if row.get("backgrounds")), None),
        suites={row["suite"]: row["suite_hash"] for row in tabled},
        measure=measure(scores[0]),
        ranking=rank_suites(results),
        breakdowns=list(rank_within_suites(results)),
        latency=latency,
        latency_finding=latency and describe_latency(latency),
        table=folded(scores_table(scores)),
        chart=returns_chart(scores),
        worst=clips.pop(),
        clips=clips,
        number_style=number_style(scores),
        sweep_table=sweeps and rank_sweeps(sweeps),
        sweep_chart=sweeps and sweep_chart(sweeps),
    )


def describe_latency(latency: Latency) -> str:
    """Holds the adapter's time against a step's."""
    cameras = "" if latency.cameras == 1 else f" for {latency.cameras} cameras"
    takes = f"The adapter takes {_ms(latency.median_ms)} a step{cameras}"
    if latency.step_ms is None:
        return f"{takes}. The environment does not say how long a step lasts."
    step = f"the {_ms(latency.step_ms)} that a step of the environment lasts"
    if latency.is_too_slow:
        return f"{takes}, which is more than {step}: in real time it would not keep up."
    return f"{takes}, {latency.median_ms / latency.step_ms:.0%} of {step}."


def scores_table(scores: Sequence[Score]) -> Table:
    first, style = scores[0], number_style(scores)
    heads = ["Suite", "Adapter", "Scene", measure(first).capitalize(), _INTERVAL]
    heads += ["Of clean", _INTERVAL]
    rates = {}
    if any(score.success_once not in (None, score.success) for score in scores):
        rates = {"success": "Success at the end", "success_once": "Success at any step"}
    elif first.metric == "return" and first.success is not None:
        rates = {"success": "Success"}
    rates.pop(first.metric, None)
    rows = []
    for score in scores:
        names = score.suite, "with" if score.adapter else "without", score.scene
        share = _cells(None if score is first else score.recovery, ".1%")
        successes = (getattr(score, rate) for rate in rates)
        others = ["" if rate is None else f"{rate:.0%}" for rate in successes]
        rows.append([*names, *_cells(score.mean, style), *share, *others])
    return Table.of([*heads, *rates.values()], rows, labels=3)


def _cells(estimate: Estimate | None, style: str) -> tuple[str, str]:
    if estimate is None:
        return "", ""
    return format(estimate.value, style), format_interval(estimate, style)


def folded(table: Table) -> Table:
    """Narrows `scores_table`: intervals go under their values, and labels under the suite."""
    suites, adapters, scenes, *numbers = zip(*table.rows, strict=True)
    notes = []
    if len(set(adapters)) > 1:
        notes.append([f"{cell.text} adapter" for cell in adapters])
    if len(set(scenes)) > 1:
        notes.append([f"{cell.text} scene" for cell in scenes])
    columns = {"Suite": [Entry(s.text, ", ".join(n)) for s, *n in zip(suites, *notes, strict=True)]}
    for head, cells in zip(table.heads[table.labels :], numbers, strict=True):
        if head == _INTERVAL:
            head, values = columns.popitem()
            columns[head] = [Entry(v.text, c.text) for v, c in zip(values, cells, strict=True)]
        else:
            columns[head] = list(cells)
    return Table.of(list(columns), zip(*columns.values(), strict=True))


def _ms(value: float) -> str:
    return f"{value:.0f} ms" if value >= 10 else f"{value:.2g} ms"


class Playback(NamedTuple):
    """A clip's pictures a second, and how that compares with the environment's time."""

    fps: float
    text: str


def playback(steps_per_second: float | None, stride: int) -> Playback:
    """Plays one step in every `stride` in real time, unless that cannot be followed.

    >>> playback(500, 1)
    Playback(fps=50.0, text='10 times slower than real time (500 steps a second)')
    """
    if steps_per_second is None:
        return Playback(20, f"at {20 * stride} steps a second, as the environment gives no rate")
    fps, rate = steps_per_second / stride, f"real time ({steps_per_second:.4g} steps a second)"
    if fps > _MAX_FPS:
        factor = math.ceil(fps / 50)
        return Playback(fps / factor, f"{factor} times slower than {rate}")
    if fps < _SLIDES_FPS and stride > 1:
        factor = math.ceil(_SLIDES_FPS / fps)
        return Playback(fps * factor, f"{factor} times faster than {rate}")
    return Playback(fps, f"in {rate}")


def _clip(folder: Path, clip: Mapping[str, Any], video: bool) -> dict[str, Any]:
    """A comparison's pictures stream into the video, and the last is its poster."""
    films = {title: Film.load(folder / FILMS / name) for title, name in clip["films"].items()}
    *_, last = films.values()
    is_worst = "worst" in clip
    timeline = last if is_worst and video else max(films.values(), key=lambda f: f.steps[-1])
    steps = timeline.steps.tolist()
    stride = steps[1] - steps[0]
    speed = playback(last.fps, stride)
    views = last.cameras
    shown = {
        "steps": steps[-1],
        "stride": stride,
        "speed": speed.text,
        "video": None,
        "width": WIDTH,
        "fallbacks": {mode for view in views.values() for mode in view.get("fallback", ()) if mode},
        "is_preprocessed": bool(last.inputs),
        "confidence": {
            camera: confidence_chart(view["confidence"], list(view["corruptions"]))
            for camera, view in views.items()
            if "confidence" in view and not is_worst
        },
    }
    with tempfile.TemporaryDirectory() as scratch:
        still, movie = (
            Path(scratch, "poster.webp" if video else "still.png"),
            Path(scratch, "a.mp4"),
        )
        if video:
            write_clip(movie, side_by_side(films, steps), speed.fps)
            shown["video"] = embed(movie)
        write_picture(still, next(side_by_side(films, steps[-1:])))
        return shown | {"still": embed(still)}
