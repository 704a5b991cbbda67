import base64
import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import threading

import av
import numpy as np
import pytest

import allweather as aw
from allweather.envs.make import find_task
from allweather.envs.toy import ToyDot
from allweather.reporting import evaluation_clips
from allweather.reporting.evaluation_page import write_evaluation_page

pytestmark = pytest.mark.usefixtures("module_short_episodes")

NAME = "<b>mine & yours</b>"
PROBE = """<script>
const [video, chart] = [document.querySelector("video"), document.querySelector("img")];
const tell = () => document.title = [
  chart.naturalWidth > 0, video.videoWidth > 0, document.querySelectorAll("b").length,
  document.documentElement.scrollWidth <= innerWidth].join(" ");
video.onloadedmetadata = onload = tell;
</script>"""


@pytest.fixture(scope="module")
def page(tmp_path_factory, module_short_episodes):
    policy = aw.load_policy("reference", "walker-walk")
    policy.name = NAME
    out = tmp_path_factory.mktemp("page")
    return aw.evaluate("walker-walk", policy, "dmc", episodes=2, out=out).report.read_text()


def test_the_page_is_whole_and_opens_with_the_verdict(page):
    assert all(
        link.startswith("data:") for link in re.findall(r'(?:src|href|poster)="(.*?)"', page)
    )
    assert (
        page.index("<h1>Undecided")
        < page.index("<table")
        < page.index("<img")
        < page.index("<video")
    )
    assert NAME not in page
    assert "&lt;b&gt;mine &amp; yours" in page
    clip = base64.b64decode(re.search(r"video/mp4;base64,(.*?)\"", page)[1])
    with av.open(io.BytesIO(clip)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert len(frames) == 13
    assert not np.array_equal(frames[0], frames[-1])


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_shows_the_chart_and_the_clip(page, tmp_path):
    (tmp_path / "probe.html").write_text(page + PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=500,900"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "probe.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert re.search("<title>(.*?)</title>", shown)[1] == "true true 0 true"


def test_without_pyav(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(aw.AllweatherError, match="--no-video"):
        aw.evaluate("walker-walk", "reference", out=tmp_path)
    page = aw.evaluate("walker-walk", "reference", episodes=1, out=tmp_path, video=False).report
    assert "<video" not in page.read_text()
    assert "data:image/png" in page.read_text()


@pytest.fixture
def simulators(monkeypatch):
    """Lists the toy-dot simulators that are built from here on."""
    built, build = [], ToyDot.__init__
    find_task("toy-dot")
    monkeypatch.setattr(ToyDot, "__init__", lambda *args: built.append(args[0]) or build(*args))
    return built


def test_the_page_comes_from_stored_files_alone(tmp_path, tiny_adapter, simulators):
    options = {
        "suites": ["rain"],
        "severities": [0.2, 1],
        "episodes": 3,
        "batch": 2,
        "video": False,
    }
    result = aw.evaluate("toy-dot", "random", tiny_adapter, out=tmp_path, **options)
    assert len(simulators) == len(result.rows) + 3  # a trial of each side, and the latency
    page = result.report.read_text()
    assert "The worst episode" in page
    result.report.unlink()
    assert same_but_for_charts(write_evaluation_page(tmp_path).read_text(), page)
    assert len(simulators) == len(result.rows) + 3


def test_a_run_that_lacks_its_films_gets_them_and_keeps_its_rows(tmp_path, tiny_adapter):
    options = {
        "suites": ["rain"],
        "severities": [1],
        "episodes": 2,
        "video": False,
        "out": tmp_path,
    }
    first = aw.evaluate("toy-dot", "random", tiny_adapter, **options)
    stills = re.findall('src="data:image/png[^"]*"', first.report.read_text())
    rows = (tmp_path / "episodes.jsonl").read_text()
    shutil.rmtree(tmp_path / "films")
    again = aw.evaluate("toy-dot", "random", tiny_adapter, **options)
    assert len(stills) == 3
    assert re.findall('src="data:image/png[^"]*"', again.report.read_text()) == stills
    assert (tmp_path / "episodes.jsonl").read_text() == rows


def test_a_damaged_film_is_named_and_a_users_file_among_them_is_kept(tmp_path):
    options = {"suites": ["rain"], "episodes": 1, "video": False, "out": tmp_path}
    aw.evaluate("toy-dot", "random", **options)
    film, mine = next((tmp_path / "films").iterdir()), tmp_path / "films" / "take1.h5"
    mine.write_text("mine")
    film.write_bytes(film.read_bytes()[:100])
    with pytest.raises(aw.InputError, match=f"{film.name} is damaged. Delete it"):
        aw.evaluate("toy-dot", "random", **options)
    film.unlink()
    aw.evaluate("toy-dot", "random", **options)
    assert (film.exists(), mine.read_text()) == (True, "mine")


def same_but_for_charts(*pages):
    """Matplotlib gives the parts of a drawing random names."""
    return len({re.sub('data:image/svg[^"]*', "", page) for page in pages}) == 1


def test_an_interrupt_ends_the_clips_that_are_being_drawn(tmp_path, monkeypatch):
    clips = aw.evaluate("toy-dot", "random", episodes=1, out=tmp_path).about["clips"]
    started, ends = threading.Event(), []

    def long_film(films, steps):
        for _ in range(20_000):
            started.set()
            yield np.zeros((16, 16, 3), np.uint8)
        ends.append(steps)

    monkeypatch.setattr(evaluation_clips, "side_by_side", long_film)
    with contextlib.suppress(KeyboardInterrupt), evaluation_clips.drawing(tmp_path, clips, True):
        assert started.wait(60)
        raise KeyboardInterrupt
    assert not ends
