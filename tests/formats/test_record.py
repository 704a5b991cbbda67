"""The record that `allweather corrupt` writes beside each output."""

from pathlib import Path

import numpy as np
import pytest

import allweather as aw
from allweather.core.files import read_rows, write_rows
from allweather.media.panels import write_clip
from allweather.workflows.file_plan import record_path
from allweather.workflows.records import first_row

V1 = Path(__file__).parent / "v1/record/wet.mkv"


def test_version_1_opens():
    rows = read_rows(record_path(V1))
    assert first_row(V1) == rows[0]
    assert [(row["frame"], row["time"]) for row in rows] == [(0, 0), (1, 0.1), (2, 0.2)]
    assert {(row["format"], row["suite"], row["seed"]) for row in rows} == {(1, "vdcs", 1)}


def test_new_records_keep_the_fields_of_version_1(tmp_path):
    pytest.importorskip("av")
    write_clip(tmp_path / "a.mkv", np.zeros((1, 8, 8, 3), np.uint8), 10)
    aw.corrupt_files(tmp_path / "a.mkv", tmp_path / "b.mkv")
    old, new = (
        {(key, type(value)) for key, value in first_row(path).items()}
        for path in (V1, tmp_path / "b.mkv")
    )
    assert old <= new


def test_a_newer_record_is_refused(tmp_path):
    write_rows(tmp_path / "wet.mkv.jsonl", [first_row(V1) | {"format": 2}])
    with pytest.raises(aw.InputError, match="newer allweather"):
        first_row(tmp_path / "wet.mkv")
