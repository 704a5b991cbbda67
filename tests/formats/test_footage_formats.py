"""What `score`, `fit` on videos and `restore` store."""

from pathlib import Path

import pytest
from PIL import Image

import allweather as aw
from allweather.core.files import write_rows
from allweather.reporting.footage_page import FootageScores
from allweather.workflows.records import first_row

V1 = Path(__file__).parent / "v1/footage"


def test_version_1_opens():
    scores = FootageScores.read(V1)
    assert [row["corruption"] for row in scores.rows] == ["clean", "haze@0.6"]
    assert scores.verdict[0] == (
        "Under haze the adapter gains 0.0 dB (35.5 to 35.5) on moving pixels, and 0.0 dB (18.0 to "
        "18.0) over the whole frame."
    )
    assert first_row(V1 / "dry.png")["adapter"] == "numpy:copy"


def test_new_files_keep_the_fields_of_version_1(tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "in/0.png")
    new = aw.score(tmp_path / "in", "numpy:copy", tmp_path / "out", suites=["haze"]).rows[1]
    old = FootageScores.read(V1).rows[1]
    assert old.keys() <= new.keys()
    assert old["with"].keys() <= new["with"].keys()
    aw.restore(tmp_path / "in/0.png", tmp_path / "dry.png", "numpy:copy")
    assert first_row(V1 / "dry.png").keys() <= first_row(tmp_path / "dry.png").keys()


def test_newer_scores_are_refused(tmp_path):
    write_rows(tmp_path / "scores.jsonl", [FootageScores.read(V1).rows[0] | {"format": 2}])
    with pytest.raises(aw.InputError, match="newer allweather"):
        FootageScores.read(tmp_path)
