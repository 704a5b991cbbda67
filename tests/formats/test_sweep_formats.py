"""A sweep file and its jobs' records, as the first release wrote them."""

import shutil
from pathlib import Path

import allweather as aw
from allweather.core.files import read_json


def test_finished_jobs_stay_finished_under_the_same_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v1" / "sweep", tmp_path / "sweep"))
    train, score = aw.sweep("grid.toml", dry_run=True)
    assert (train.status, score.status) == ("pending", "pending")  # their results are not kept
    (train.folder / "config.json").touch()
    (score.folder / "episodes.jsonl").touch()
    for job in aw.sweep("grid.toml", dry_run=True):
        assert job.status == "done"
        assert job.spec("").labels == read_json(job.folder / "labels.json")
