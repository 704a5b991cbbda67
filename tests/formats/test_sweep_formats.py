"""A sweep file and its jobs' records, as the first release wrote them."""

import shutil
from pathlib import Path

import pytest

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
        assert job.labels == read_json(job.folder / "labels.json")


def test_jobs_stay_finished_once_the_file_has_the_new_names_of_settings(tmp_path, monkeypatch):
    fixture = Path(__file__).parent / "v1" / "sweep-renamed"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "sweep"))
    file = Path("grid.toml")
    file.write_text(file.read_text().replace("target_rate", "tau"))
    train, score = aw.sweep(file, dry_run=True)
    (train.folder / "config.json").touch()
    (score.folder / "episodes.jsonl").touch()
    assert [job.status for job in aw.sweep(file, dry_run=True)] == ["done", "done"]
    file.write_text(file.read_text().replace("0.1", "0.2"))
    with pytest.raises(aw.InputError, match=r"encoder_tau was 0\.1, now 0\.2"):
        aw.sweep(file, dry_run=True)
