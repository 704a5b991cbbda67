"""An evaluation's stored films as the clips of its page."""

import contextlib
import itertools
import math
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from allweather.core.machine import cpu_cores
from allweather.evaluation.clips import Clip
from allweather.evaluation.film import WIDTH, Film, side_by_side
from allweather.evaluation.results import FILMS
from allweather.media.panels import write_clip, write_picture
from allweather.reporting.evaluation_charts import confidence_chart
from allweather.reporting.pages import embed

_MAX_FPS = 60  # what a screen shows
_SLIDES_FPS = 4  # for a film that has lost so many steps that it would be slower
_MAX_THREADS = 4  # each holds a clip's films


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


@contextlib.contextmanager
def drawing(folder: Path, clips: Sequence[Clip], video: bool) -> Iterator[Iterator[Clip]]:
    """Draws the clips in the background, and yields what waits for each of them in turn."""
    threads, stop = ThreadPoolExecutor(min(cpu_cores(), _MAX_THREADS)), threading.Event()
    try:
        # The last one, the worst episode, takes longest.
        drawn = [threads.submit(_draw, folder, clip, video, stop) for clip in reversed(clips)]
        yield (_with_charts(clip.result()) for clip in reversed(drawn))
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)


def _with_charts(clip: Clip) -> Clip:
    """Matplotlib's settings are global, so only one thread may use it."""
    charts = {camera: confidence_chart(*trace) for camera, trace in clip["confidence"].items()}
    return clip | {"confidence": charts}


def _draw(folder: Path, clip: Clip, video: bool, stop: threading.Event) -> Clip:
    """A comparison's pictures stream into the video, and the last is its poster."""
    films = {title: Film.load(folder / FILMS / name) for title, name in clip["films"].items()}
    *_, last = films.values()
    is_worst = "worst" in clip
    timeline = last if is_worst and video else max(films.values(), key=lambda f: f.steps[-1])
    steps = timeline.steps.tolist()
    stride = steps[1] - steps[0]
    speed = playback(last.fps, stride)
    views = last.cameras
    shown = clip | {
        "steps": steps[-1],
        "stride": stride,
        "speed": speed.text,
        "video": None,
        "width": WIDTH,
        "fallbacks": {mode for view in views.values() for mode in view.get("fallback", ()) if mode},
        "is_preprocessed": bool(last.inputs),
        "confidence": {
            camera: (view["confidence"], list(view["corruptions"]))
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
            pictures = itertools.takewhile(lambda _: not stop.is_set(), side_by_side(films, steps))
            write_clip(movie, pictures, speed.fps)
            shown["video"] = embed(movie)
        write_picture(still, next(side_by_side(films, steps[-1:])))
        return shown | {"still": embed(still)}
