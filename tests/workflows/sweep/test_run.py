"""Running, failing, resuming and being killed."""

import errno
import multiprocessing
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import allweather as aw
from allweather.cli import main
from allweather.core.files import locked_folder, read_json, read_rows
from allweather.core.locks import LOCK
from allweather.workflows.sweep.jobs import Job
from allweather.workflows.sweep.local import Processes

CHAIN = """
[train.a]
agent = "drqv2"
task = "toy-dot"
preset = "debug"
env_steps = 80
method = "mine, <b>"

[evaluate.e]
policy = "@a"
suites = ["clean"]
episodes = 1
video = false
"""
POLICIES = """
import os, pathlib

def picky(obs):
    if not pathlib.Path("mended").exists():
        raise KeyError("not today")
    return [0.0, 0.0]

def crash(obs):
    os._exit(7)
"""


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


def test_a_second_run_does_only_what_is_new(write):
    train, score = aw.sweep(write(CHAIN), jobs=0)
    assert (train.status, score.status) == ("done", "done")
    assert read_json(train.folder / "labels.json") == {"format": 1, "method": "mine, <b>"}
    labels = {"format": 1, "method": "mine, <b>", "adapter": None}
    assert read_json(score.folder / "labels.json") == labels
    origin = read_json(train.folder / "config.json")["provenance"]["command"]
    assert origin == "allweather sweep grid.toml  # a/toy-dot_drqv2_seed=0"

    before = stamps("runs")
    aw.sweep(write(CHAIN + 'device = "cpu"'), jobs=0)
    assert stamps("runs") == before

    trained = stamps(train.folder / "policy")
    aw.sweep(write(CHAIN.replace("episodes = 1", "episodes = 2").replace("<b>", "2")), jobs=0)
    assert [row["episode"] for row in read_rows(score.folder / "episodes.jsonl")] == [0, 1]
    assert {read_json(job.folder / "labels.json")["method"] for job in (train, score)} == {
        "mine, 2"
    }
    assert stamps(train.folder / "policy") == trained

    changed = write(CHAIN.replace("80", "60"))
    with pytest.raises(aw.InputError, match="env_steps was 80, now 60"):
        aw.sweep(changed, jobs=0)
    shutil.rmtree(train.folder)
    with pytest.raises(aw.InputError, match=r"e/toy-dot.*policy was"):  # it scored the old one
        aw.sweep(changed, jobs=0)


def test_a_failure_blocks_its_dependants_and_no_others(write, capsys):
    write(POLICIES, "sweep_policies.py")
    text = """
    [collect.frames]
    task = "toy-dot"
    grid.policy = ["sweep_policies:picky", "random"]
    frames = 20
    episode_steps = 4
    [fit.adapter]
    data = "@frames"
    widths = [4, 8]
    steps = 1
    batch_size = 4
    monitor = false
    [evaluate.scores]
    policy = "random"
    adapter = "@adapter"
    suites = ["clean"]
    episodes = 1
    video = false
    """
    command = ["sweep", str(write(text)), "--jobs", "0"]
    assert main(command) == 1
    out, err = capsys.readouterr()
    statuses = [line.split()[0] for line in out.splitlines()[1:-1]]
    assert statuses == ["failed", "done", "blocked", "done", "blocked", "done"]
    assert "not today" in Path(err.split("Its log is ")[1].strip()).read_text()
    assert not Path("runs/grid/adapter/toy-dot_sweep_policies-picky").exists()

    kept = stamps("runs/grid/scores/toy-dot_random")
    Path("mended").touch()
    assert main(command) == 0
    assert "6 done" in capsys.readouterr().out
    assert stamps("runs/grid/scores/toy-dot_random") == kept
    labels = read_json(Path("runs/grid/scores/toy-dot_random/labels.json"))
    assert labels == {"format": 1, "method": "random", "adapter": "adapter, data=random"}


def test_a_process_that_dies_fails_alone(write):
    write(POLICIES, "sweep_crashes.py")
    text = '[collect.c]\ntask = "toy-dot"\nframes = 20\n'
    text += 'grid.policy = ["sweep_crashes:crash", "random"]'
    dead, alive = aw.sweep(write(text), jobs=2)
    assert (dead.status, dead.error) == ("failed", "Its process ended with status 7.")
    assert alive.status == "done"
    assert "Saved" in alive.log.read_text()


def test_a_report_says_so_until_its_sweep_is_finished(write):
    text = '[evaluate.e]\ntask = "toy-dot"\nepisodes = 1\nvideo = false\nsuites = ["clean"]\n'
    write(POLICIES, "sweep_dies.py")
    aw.sweep(write(text + 'grid.policy = ["random", "sweep_dies:picky"]'), jobs=0)
    assert "is unfinished" in aw.report("runs").read_text()
    aw.sweep(write(text + 'grid.policy = ["random"]'), jobs=0)
    assert "is unfinished" not in aw.report("runs").read_text()


def test_a_second_sweep_on_one_output_is_refused(write):
    file = write('[collect.c]\ntask = "toy-dot"\npolicy = "random"\nframes = 20')
    with ThreadPoolExecutor() as pool, locked_folder(Path("runs/grid")):
        refusal = pool.submit(aw.sweep, file, jobs=0).exception()
    assert "Another process is writing to runs/grid" in str(refusal)
    assert not Path("runs/grid/c").exists()


def test_a_full_disk_ends_the_sweep_and_fails_no_job(write, monkeypatch, capsys):
    def fill(plan):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("allweather.workflows.collect.run", fill)
    file = write('[collect.c]\ntask = "toy-dot"\npolicy = "random"\ngrid.frames = [20, 30]')
    assert main(["sweep", str(file), "--jobs", "0"]) == 2
    assert capsys.readouterr().err.count("No space left") == 1
    assert not list(Path().rglob("job.json"))


def test_processes_share_the_cores_and_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("allweather.workflows.sweep.local.cpu_cores", lambda: 12)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    job = Job("a", "b", "train", {}, Path())
    given = [Processes(3)._environment(slot, job) for slot in range(3)]
    assert [env["CUDA_VISIBLE_DEVICES"] for env in given] == ["4", "6", "4"]
    assert given[0]["OMP_NUM_THREADS"] == "4"


LONG = CHAIN.replace("env_steps = 80", "env_steps = 400\neval_every = 0").replace(
    'suites = ["clean"]\nepisodes = 1', "episodes = 6\nbatch = 1"
)
ADAPTED = """
adapter = "@f"

[collect.c]
policy = "@a"
frames = 200

[fit.f]
data = "@c"
widths = [4, 8]
steps = 80
batch_size = 4
"""
CHECKPOINT, ROWS = "a/*/policy/checkpoint.safetensors", "e/*/episodes.jsonl"


@pytest.mark.parametrize(
    ("text", "moments"),
    [
        pytest.param(LONG, [CHECKPOINT, ROWS], id="bare"),
        pytest.param(
            LONG + ADAPTED,
            [CHECKPOINT, "c/*/.frames.h5.parts/.*.partial.part", "f/*/panels/02.png", ROWS],
            id="adapted",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_killed_sweep_leaves_no_orphan_and_ends_with_the_same_rows(
    write, monkeypatch, text, moments
):
    file, out = write(text), Path("runs/grid")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    for pattern in moments:
        if pattern == ROWS:  # no process need start only to finish the training
            aw.sweep(file, jobs=0, stages=["a"])
        # A fork has its imports already. Its jobs are fresh processes.
        sweep = multiprocessing.get_context("fork").Process(
            target=main, args=[["sweep", str(file)]]
        )
        sweep.start()
        while not (found := [path for path in out.glob(pattern) if _has_content(path)]):
            assert sweep.is_alive()
            time.sleep(0.005)
        sweep.kill()
        sweep.join()
        folder = Path(*found[0].parts[:4])
        with locked_folder(folder, wait=True):  # an orphan would hold it until the job was done
            assert not (folder / "job.json").exists()
    path = found[0]
    with path.open("a") as rows:
        rows.write('{"format": 1, "task": "toy')
    assert {job.status for job in aw.sweep(file, jobs=0)} == {"done"}
    resumed = read_rows(path)

    shutil.rmtree(out)
    aw.sweep(file, jobs=0)
    assert resumed == read_rows(path)
    assert len(resumed) >= 12


def test_a_finished_sweep_clears_the_locks_of_one_that_was_killed_at_its_end(write):
    file = write('[collect.c]\ntask = "toy-dot"\npolicy = "random"\nframes = 20\n')
    (job,) = aw.sweep(file, jobs=0)
    locks = [folder / LOCK for folder in (job.out, job.folder)]
    for lock in locks:
        lock.touch()
    aw.sweep(file, jobs=0)
    assert not any(lock.exists() for lock in locks)


def _has_content(path):
    try:
        return path.stat().st_size > 0
    except FileNotFoundError:
        return False
