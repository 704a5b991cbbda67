"""A seed gives what it gave in the release. `released.json` is `record.py`'s output there."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from allweather.core.formats import upgrade_settings

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
RELEASE = "14fd23f"
RECORDER = runpy.run_path(str(HERE / "record.py"), run_name="record")


# What has been added since, and the verdict's wording.
NEW = re.compile(
    r"/(success_once|glorot|seed_relu|posterior_width|eval_suites|eval_adapter|model"
    r"|from_zero_share|verdict|layouts|observations|groups)(/|$)"
)


def leaves(value, path=""):
    """Flattens JSON, so that a failure names the place."""
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        k: v
        for key, part in parts
        for k, v in leaves(part, f"{path}/{key}").items()
        if not NEW.search(k)
    }


@pytest.mark.parametrize("part", RECORDER["PORTABLE"])
def test_seeds_give_the_recorded_results(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = json.loads((HERE / "released.json").read_text())[part]
    old, new = (
        {key: value for key, value in leaves(side).items() if not key.endswith("/digest")}
        for side in (released, RECORDER["record"](part))
    )
    # Another processor or GL driver may round a few pixels the other way.
    assert new == {k: pytest.approx(v, abs=0.1 if "/means/" in k else 1e-6) for k, v in old.items()}


@pytest.mark.slow
@pytest.mark.parametrize("part", RECORDER["PARTS"])
def test_this_machine_gives_the_releases_results_bit_for_bit(part, tmp_path):
    """The release's configs are read in today's keys. No entry is exempt.

    Frames of another size than an adapter's are restored otherwise than in the release, but the
    recorded entries do not show that: a room is drawn at 84 px, and scaled after the adapter.
    """
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path, check=True)

    def record(checkout, object_hook=None):
        command = [sys.executable, HERE / "record.py", tmp_path / "out.json", part]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout / "src")}, check=True)
        return json.loads((tmp_path / "out.json").read_text(), object_hook=object_hook)[part]

    assert leaves(record(ROOT)) == leaves(record(tmp_path, upgrade_settings))
