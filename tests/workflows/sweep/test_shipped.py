"""The files under `sweeps/`."""

import functools
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

import allweather as aw
from allweather.core.files import read_json, read_rows
from allweather.envs import make
from allweather.envs.toy import ToyDot

FOLDER = Path(__file__).parents[3] / "sweeps"
NAMES = sorted(p.relative_to(FOLDER).with_suffix("").as_posix() for p in FOLDER.rglob("*.toml"))
QUICK = {"small/table-2", "belief/table-3"}


@functools.cache
def plan(name):
    with mock.patch("allweather.agents.ftr.require"):  # only `make test-slow` installs SAM 2
        return aw.sweep(FOLDER / f"{name}.toml", dry_run=True, out="nowhere")


def marks(name):
    speed = [] if name in QUICK else [pytest.mark.slow]
    return [*speed, pytest.mark.sims] if "robo" in name else speed


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    """Lets the tables share their jobs, as they do for a user."""
    return tmp_path_factory.mktemp("sweeps")


@pytest.mark.parametrize("name", NAMES)
def test_the_full_form_passes_the_checks(name):
    for job in plan(name):
        is_published = name.startswith(("aco-moe/", "belief/")) and job.command == "train"
        if is_published and "init" not in job.options and job.options["agent"] != "ftr":
            assert job.options["env_steps"] == (200_000 if "robosuite" in name else 1_000_000)


def test_ours_covers_each_cell_once():
    jobs = plan("ours")
    cells = Counter((j.task, s, j.options["episodes"]) for j in jobs for s in j.options["suites"])
    assert (len(cells), max(cells.values())) == (9 * 17, 1)
    assert {(s, n) for _, s, n in cells if n != 5} == {
        ("vdcs", 50),
        ("motion_blur", 20),
        ("storm", 20),
    }
    assert {job.options["seed"] for job in jobs} == {2026}


def test_a_student_may_start_from_another_tasks():
    starts = {
        j.task: j.options["init"].task for j in plan("shipped/policies") if "init" in j.options
    }
    assert starts == {"walker-run": "walker-walk", "walker-stand": "walker-walk"}


def test_tables_share_their_training():
    def backbones(name):
        return {job.id: job.identity for job in plan(name) if job.stage in ("dreamer", "belief")}

    assert backbones("aco-moe/table-1") == backbones("aco-moe/table-9") != {}
    assert backbones("belief/table-1") == backbones("belief/table-3") != {}
    trained = [job for job in plan("aco-moe/all") if job.command == "train"]
    assert len({repr(sorted(job.identity.items())) for job in trained}) == len(trained)


@pytest.mark.usefixtures("short_episodes")
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in NAMES])
def test_the_reduced_form_runs(name, shared_folder, monkeypatch):
    monkeypatch.chdir(shared_folder)
    monkeypatch.setattr(ToyDot, "max_env_steps", 16)
    monkeypatch.setattr(make, "_shipped_task", functools.cache(make._simulator_task))
    jobs = aw.sweep(FOLDER / f"{name}.toml", reduced=True, jobs=0)
    assert [(job.id, job.error) for job in jobs if job.status != "done"] == []
    scored = [job for job in jobs if job.command == "evaluate"]
    assert scored or "shipped" in name or any(job.command in ("probe", "fit") for job in jobs)
    for job in scored:
        rows = read_rows(job.folder / "episodes.jsonl")
        assert {row["suite"] for row in rows} == {"clean", *job.options["suites"]}
        assert any(row["adapter"] for row in rows) == bool(job.adapter)
        assert read_json(job.folder / "labels.json")["method"] == job.method
