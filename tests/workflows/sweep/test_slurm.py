"""Slurm's commands are small scripts here. `test_real_slurm.py` tries the real ones."""

import os
import re
import shlex
from pathlib import Path

import pytest

import allweather as aw
from allweather.core.files import read_rows
from allweather.envs.toy import ToyDot
from allweather.workflows.sweep import sbatch, slurm

SCORE = """
[slurm]
partition = "a b; touch hacked"
gpus = 1
sbatch.mail_type = "FAIL"

[evaluate.e]
task = "toy-dot"
policy = "random"
suites = ["clean"]
episodes = 2
batch = 1
video = false
slurm = { minutes = 600, cpus = 2 }
"""
# The job starts once submitit has put its files in place, and again for as long as it is requeued.
COMMANDS = {
    "sbatch": 'cp "$1" script.sh; echo >>submissions; touch due; echo Submitted batch job 7',
    "squeue": """[[ $* != *--jobs* ]] || exec echo RUNNING N/A
    while rm due 2>/dev/null; do
        SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_JOB_NUM_NODES=1 SLURM_NODEID=0 SLURM_PROCID=0 \
            SLURM_LOCALID=0 SLURM_JOB_NODELIST=node bash script.sh
    done; cat queue 2>/dev/null; rm -f queue""",
    "srun": 'log=${3/\\%j_\\%t/7_0}; shift 4; exec "$@" >>"$log" 2>&1',
    "scontrol": 'echo "$@" >>controlled; touch due',
}
PREEMPTED = """
import os, pathlib, signal

steps = 0

def act(obs):
    global steps
    steps += 1
    if steps == 75 and not pathlib.Path("controlled").exists():
        os.kill(os.getpid(), signal.SIGNAL)
    return [0.0, 0.0]
"""


@pytest.fixture
def cluster(write, monkeypatch):
    def install(**changes):
        for name, body in (COMMANDS | changes).items():
            write(f"#!/bin/bash\n{body}\n", f"bin/{name}").chmod(0o755)

    install()
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "POLL_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(slurm, "SECONDS_FOR_A_RECORD", 0)
    return install


@pytest.mark.parametrize("signal", ["SIGUSR2", pytest.param("SIGTERM", marks=pytest.mark.slow)])
def test_a_preempted_job_is_requeued_and_names_stay_text(cluster, write, signal):
    write(PREEMPTED.replace("SIGNAL", signal), "sweep_preempted.py")
    text = SCORE.replace("random", "sweep_preempted:act") + 'device = "cpu"\n'
    text += 'variants."$(touch hacked)" = {}'
    (job,) = aw.sweep(write(text), slurm=True, out="a 'b' $(touch hacked)")
    assert job.status == "done"
    assert Path("controlled").read_text() == "requeue 7\n"
    assert "preempted" in job.log.read_text()
    assert len(read_rows(job.folder / "episodes.jsonl")) == 2
    assert not list(Path().rglob("hacked"))
    lines = [line for line in Path("script.sh").read_text().splitlines() if "#SBATCH" in line]
    flags = {flag for line in lines for flag in shlex.split(line)[1:]}
    assert flags >= {"--requeue", "--partition=a b; touch hacked", "--mail-type=FAIL"}
    assert flags >= {"--time=600", "--cpus-per-task=2", "--gpus-per-node=1"}


def test_a_job_in_the_queue_is_taken_up_and_not_submitted_again(cluster, write):
    (job,) = aw.sweep(write(SCORE), jobs=0)
    record = job.folder / "job.json"
    record.rename("record")
    write(f"3 another job\n12 {sbatch.queue_name(job)}\n", "queue")
    cluster(squeue=f"cat queue 2>/dev/null && rm queue || mv record {record}")
    (job,) = aw.sweep("grid.toml", slurm=True)
    assert (job.status, job.log.name) == ("done", "12_0_log.out")
    assert not Path("submissions").exists()


def test_a_job_that_vanishes_fails_and_one_from_before_gets_another_go(cluster, write):
    (job,) = aw.sweep(write(SCORE), dry_run=True)
    write(f"12 {sbatch.queue_name(job)}\n", "queue")
    # In between, Slurm fails to answer once.
    cluster(squeue="cat queue 2>/dev/null && rm queue && touch down || ! rm down 2>/dev/null")
    (job,) = aw.sweep("grid.toml", slurm=True)
    assert job.status == "failed"
    assert "job 7 was cancelled" in job.error
    assert Path("submissions").read_text() == "\n"


def test_a_refused_submission_is_a_failed_job(cluster, write):
    cluster(sbatch="echo invalid partition >&2; exit 1")
    (job,) = aw.sweep(write(SCORE), slurm=True)
    assert job.status == "failed"
    assert "invalid partition" in job.error


POLICY = "Job violates accounting/QOS policy (job submit limit, user size and/or time limits)"


@pytest.mark.parametrize(
    ("refusal", "submissions"),
    [
        (f"QOSMaxSubmitJobPerUserLimit {POLICY}", 3),
        (f"AssocGrpSubmitJobsLimit {POLICY}", 3),
        (POLICY, 3),
        ("Socket timed out on send/recv operation", 3),
        ("Unable to contact slurm controller (connect failure)", 3),
        (f"QOSMaxWallDurationPerJobLimit {POLICY}", 1),
    ],
)
def test_a_submission_is_tried_again_if_waiting_can_help(cluster, write, refusal, submissions):
    busy = f'echo >>tries; [ $(wc -l <tries) = 3 ] || {{ echo "{refusal}" >&2; exit 1; }}'
    cluster(sbatch=f"{busy}; echo Submitted batch job 7", squeue="true")
    (job,) = aw.sweep(write(SCORE), slurm=True)
    assert len(Path("tries").read_text()) == submissions
    assert ("job 7 was cancelled" if submissions == 3 else "MaxWall") in job.error
    assert len(list(job.folder.glob("slurm/*.pkl"))) <= 2


def test_a_job_that_was_taken_despite_a_timeout_is_not_submitted_again(cluster, write):
    cluster(sbatch=COMMANDS["sbatch"] + "; echo Socket timed out >&2; exit 1")
    (job,) = aw.sweep(write(SCORE), slurm=True)
    assert job.status == "done"
    assert Path("submissions").read_text() == "\n"


def test_the_shells_allocation_and_submitits_wckey_stay_out(cluster, write, monkeypatch):
    for name in ("SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "1")
    cluster(sbatch=f"env >inherited; {COMMANDS['sbatch']}", squeue="true")
    aw.sweep(write(SCORE.replace("cpus = 2", "sbatch.mail_type = false")), slurm=True)
    inherited = Path("inherited").read_text().splitlines()
    assert {"SLURM_CONF=1", "SBATCH_ACCOUNT=1"} <= set(inherited)
    assert not {"SLURM_MEM_PER_CPU=1", "SRUN_CPUS_PER_TASK=1"} & set(inherited)
    assert os.environ["SLURM_MEM_PER_CPU"] == "1"
    assert not re.search("--wckey|--mail-type", Path("script.sh").read_text())


def test_a_changed_job_that_never_starts_is_not_done(cluster, write):
    write('modes = ["rain"]', "w.toml")
    aw.sweep(write(SCORE.replace('"clean"', '"w.toml"')), jobs=0)
    write('modes = ["snow"]', "w.toml")
    cluster(squeue="true")
    assert [job.status for job in aw.sweep("grid.toml", slurm=True)] == ["failed"]


def test_a_node_does_not_inherit_the_backend_that_checking_chose(cluster, write, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL")

    def build(size, render):
        os.environ["MUJOCO_GL"] = "osmesa"
        return ToyDot(size, render)

    aw.register_task("drawn", build)
    cluster(squeue="true")
    aw.sweep(write(SCORE.replace("toy-dot", "drawn")), slurm=True)
    assert "unset MUJOCO_GL" in Path("script.sh").read_text().splitlines()


def test_what_slurm_cannot_do_is_refused_at_the_start(cluster, write, monkeypatch):
    file = write(SCORE)
    with pytest.raises(aw.InputError, match="misread the %"):
        aw.sweep(file, slurm=True, out="100%j")
    cluster(squeue="echo no controller >&2; exit 1")
    with pytest.raises(aw.AllweatherError, match="no controller"):
        aw.sweep(file, slurm=True)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(aw.InputError, match="no sbatch"):
        aw.sweep(file, slurm=True)
    assert not Path("runs").exists()
