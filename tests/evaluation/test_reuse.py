"""Rows and adapters are reused by content."""

import logging

import gymnasium as gym
import pytest

import allweather as aw
from allweather.core.files import read_rows


@pytest.fixture
def world(lamp):
    """Registers Lamp-v0, which reads what it pays from a dict, as it might from a file."""
    world = {"early": 1, "late": 1, "steps": 0}

    class Paying(lamp):
        def step(self, action):
            world["steps"] += 1
            self.t += 1
            return self.show(), world["late" if self.t > 10 else "early"], False, False, {}

    gym.register("Lamp-v0", Paying, max_episode_steps=12)
    yield world
    del gym.registry["Lamp-v0"]


@pytest.mark.parametrize(("part", "new"), [("early", 32), ("late", 16)])
def test_an_id_is_run_again_once_its_environment_has_changed(world, score, caplog, part, new):
    assert score("Lamp-v0", "random").score("clean").mean.value == 12
    with caplog.at_level(logging.INFO):
        folder = score("Lamp-v0", "random").report.parent
    assert "Keeping the 8 finished episodes" in caplog.text
    world[part] = 3
    assert score("Lamp-v0", "random").score("clean").mean.value == new
    assert {row["return"] for row in read_rows(folder / "episodes-1.jsonl")} == {12}


def test_code_that_no_sample_reaches_counts_too(lamp, score, caplog):
    for tell in (lambda self: {}, lambda self: {} if self.t < 99 else {"late": True}):
        gym.registry.pop("Edited-v0", None)
        gym.register("Edited-v0", type("Edited", (lamp,), {"tell": tell}))
        with caplog.at_level(logging.INFO):
            score("Edited-v0", "random")
    del gym.registry["Edited-v0"]
    assert "The environment has changed" in caplog.text


def test_rows_from_behind_wrappers_are_not_taken_for_bare_ones(world, score):
    def doubled(env):
        return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

    assert score("Lamp-v0", "random", preprocess=doubled).score("clean").mean.value == 24
    assert score("Lamp-v0", "random").score("clean").mean.value == 12


@pytest.mark.usefixtures("no_page")
def test_harden_fits_again_for_a_changed_environment_and_loses_nothing(world, tmp_path):
    def harden():
        options = {"minutes": 0.01, "episodes": 1, "widths": (8, 8), "masks": "none"}
        aw.harden("Lamp-v0", "random", out=tmp_path, video=False, suites=["haze"], **options)
        return (tmp_path / "adapter.safetensors").read_bytes()

    first = harden()
    assert harden() == first
    world["early"] = 2
    assert harden() != first
    assert (tmp_path / ".superseded/1/adapter.safetensors").read_bytes() == first
