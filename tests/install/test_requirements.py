import re
from pathlib import Path

import pytest

from allweather import AllweatherError
from allweather.envs import requirements
from allweather.workflows.doctor import doctor

ROOT = Path(__file__).parents[2]


def test_the_named_versions_are_the_tested_ones():
    texts = [Path(requirements.__file__).read_text(), (ROOT / "docs/installing.md").read_text()]
    pins = {pin for text in texts for pin in re.findall(r"\w+==[\d.]+", text)}
    assert f"mujoco=={requirements.MUJOCO_TESTED}" in pins
    assert pins <= set((ROOT / "constraints.txt").read_text().split())


@pytest.mark.parametrize("simulator", ["dm_control", "robodesk"])
def test_what_needs_dm_control_names_its_command(simulator, monkeypatch):
    monkeypatch.setattr(requirements, "installed", {"robodesk": "1.0.0"}.get)
    with pytest.raises(AllweatherError, match=r"needs dm_control.*pip install.* dm_control"):
        requirements.require(simulator)


def test_doctor_needs_no_simulator(monkeypatch):
    monkeypatch.setattr(requirements, "installed", {}.get)
    found = dict(doctor())
    assert "pip install" in found["dm_control"]
    assert "make sims" in found["robosuite"]
    assert "no PyAV" in found["Video"]
