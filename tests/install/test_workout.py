"""Runs the quick parts of the installs' workout here, so that it keeps up with shipped weights."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("check", ["check_wrappers", "check_file_commands"])
def test_it_passes_in_this_environment(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).with_name("workout.py")))[check]()
