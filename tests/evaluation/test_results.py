"""An evaluation's folder, as later runs with other settings find it."""

import pytest

import allweather as aw
from allweather.core.files import read_rows
from allweather.evaluation import clips, results
from allweather.evaluation.film import Film
from allweather.evaluation.outcome import Evaluation

SWEEP = {"suites": ["rain"], "severities": [0.5, 1], "episodes": 3, "video": False}


def worst_films(folder):
    clip = Evaluation.read(folder).about["clips"][-1]
    return [Film.load(folder / results.FILMS / name) for name in clip["films"].values()]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.usefixtures("no_page")
def test_the_worst_episode_is_filmed_whole_at_any_batch_size(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(clips, "CLIP_STEPS", 4)
    monkeypatch.setattr(clips, "MAX_FILM_PIXELS", 60 * 32 * 32)  # room for one episode
    result = aw.evaluate("toy-dot", "random", out=tmp_path, batch=batch, **SWEEP | {"video": True})
    clean, worst = worst_films(tmp_path)
    assert clean.steps.tolist() == worst.steps.tolist() == list(range(51))
    assert worst.rewards.sum() == pytest.approx(min(r["return"] for r in result.rows))


def test_a_run_grows_into_the_one_that_was_asked_for_at_once(tmp_path):
    whole = aw.evaluate("toy-dot", "random", out=tmp_path / "whole", **SWEEP)
    aw.evaluate("toy-dot", "random", out=tmp_path / "grown", suites=["haze"], episodes=1)
    grown = aw.evaluate("toy-dot", "random", out=tmp_path / "grown", batch=2, **SWEEP)
    assert grown.rows == whole.rows
    assert len(read_rows(tmp_path / "grown" / results.EPISODES)) == len(whole.rows) + 1
    kept, expected = (
        {path.name for path in (tmp_path / run / results.FILMS).iterdir()}
        for run in ("grown", "whole")
    )
    assert kept == expected


def test_a_gallery_adds_only_registered_tasks(tmp_path):
    with pytest.raises(aw.InputError, match="Unknown task"):
        aw.preview("toy-dot", "all", tmp_path / "gallery.md", also=["Pendulum-v1"])
    assert not list(tmp_path.iterdir())
