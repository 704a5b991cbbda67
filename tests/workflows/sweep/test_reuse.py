"""A job is reused only while all that it reads is unchanged."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import allweather as aw
from allweather.cli import main
from allweather.core.files import read_rows
from allweather.reporting.probes import find_probes

FILES = {
    "mine.py": """
import pathlib
import gymnasium as gym, numpy as np
import helper

GAIN = float(pathlib.Path("gain.txt").read_text())

def act(obs):
    return [float(pathlib.Path("push.txt").read_text()), helper.PUSH]

def timid(obs):
    return [GAIN * 1e-6, 0.0]

def dim(frame, severity, rng):
    return frame * (helper.DIM if severity > 0.8 else 1)

def restore(frame):
    return frame // int(pathlib.Path("divisor.txt").read_text())

class Robot(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, arena=None):
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.integers(256, size=(16, 16, 3), dtype=np.uint8), {}

    def step(self, action):
        self.steps += 1
        end = self.steps == 20
        return np.zeros((16, 16, 3), np.uint8), helper.PRIZE * end, end, False, {}
""",
    "helper.py": "PUSH = 0.1\nDIM = 0.1\nPRIZE = 0.1\n",
    "gain.txt": "1",
    "push.txt": "0.1",
    "divisor.txt": "1",
    "arena.xml": "1",
    "W.TOML": 'modes = ["rain@0.1"]',
    "coded.toml": 'modes = ["mine:dim@0.9"]',
}
SCORE = {"task": '"toy-dot"', "policy": '"random"', "suites": '["clean"]'}
ROBOT = {"task": '"mine:Robot"', "max_steps": "30", "env_kwargs.arena": '"arena.xml"'}
CHAIN = """
[train.a]
agent = "drqv2"
task = "toy-dot"
preset = "debug"
env_steps = 80
suite = "W.TOML"

[evaluate.e]
policy = "@a"
suites = ["clean"]
episodes = 1
video = false
"""


@pytest.fixture
def scoring(write, forget):
    """Writes the user's files, and returns what writes a sweep of one evaluation."""
    for name, text in FILES.items():
        write(text, name)

    def scoring(options):
        lines = [f"{key} = {value}" for key, value in (SCORE | options).items()]
        return write("\n".join(["[evaluate.e]", "episodes = 1", "video = false", *lines]))

    return scoring


def edit(name):
    Path(name).write_text(Path(name).read_text().replace("1", "9"))


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*")}


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"suites": '["W.TOML+snow"]'}, "W.TOML"),
        ({"suites": '["coded.toml"]'}, "helper.py"),
        ({"policy": '"mine:act"'}, "helper.py"),
        ({"policy": '"mine:act"'}, "push.txt"),
        ({"policy": '"mine:timid"'}, "gain.txt"),
        ({"adapter": '"mine:restore"'}, "divisor.txt"),
        (ROBOT, "helper.py"),
        (ROBOT, "arena.xml"),
    ],
)
def test_a_job_runs_again_after_a_change_and_only_then(scoring, forget, options, changed):
    file = scoring(options)
    (job,) = aw.sweep(file, jobs=0)
    rows, before = read_rows(job.folder / "episodes.jsonl"), stamps()
    forget()
    assert aw.sweep(file, jobs=0)[0].status == "done"
    assert stamps() == before

    edit(changed)
    forget()
    assert aw.sweep(file, jobs=0)[0].status == "done"
    assert read_rows(job.folder / ".superseded/1/episodes.jsonl") == rows
    assert len(read_rows(job.folder / "episodes.jsonl")) == len(rows)


def test_a_report_counts_only_the_new_results(scoring, forget):
    file = scoring(ROBOT)
    aw.sweep(file, jobs=0)
    edit("helper.py")
    forget()
    aw.sweep(file, jobs=0)
    aw.report("runs", out="report")
    tables = "".join(path.read_text() for path in Path("report").glob("*.csv"))
    assert "0.9" in tables
    assert "0.1" not in tables
    assert "0.5" not in tables


def test_a_probe_that_was_set_aside_is_not_found(tmp_path):
    (tmp_path / ".superseded/1").mkdir(parents=True)
    for name in ("probe.json", "probe-config.json"):
        (tmp_path / ".superseded/1" / name).write_text("damaged")
    assert find_probes([tmp_path]) == []


def test_backgrounds_are_known_by_their_pixels(scoring):
    def paint(grey):
        Path("clips/a").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((16, 16, 3), grey, np.uint8)).save("clips/a/0.bmp")

    file = scoring({"suites": '["video-hard"]', "split": '"all"', "backgrounds": '"clips"'})
    paint(0)
    aw.sweep(file, jobs=0)
    paint(0)
    assert aw.sweep(file, dry_run=True)[0].status == "done"
    paint(200)
    assert aw.sweep(file, dry_run=True)[0].status == "pending"


def test_what_depends_on_a_changed_job_goes_with_it(scoring, write):
    _, score = aw.sweep(write(CHAIN), jobs=0)
    (old,) = read_rows(score.folder / "episodes.jsonl")
    edit("W.TOML")
    assert [job.status for job in aw.sweep("grid.toml", dry_run=True)] == ["pending", "pending"]
    aw.sweep("grid.toml", jobs=0, stages=["a"])
    assert not (score.folder / "episodes.jsonl").exists()
    aw.sweep("grid.toml", jobs=0)
    (new,) = read_rows(score.folder / "episodes.jsonl")
    assert new["policy_hash"] != old["policy_hash"]

    # A moved project stays done. So does one without hashes, as the first release left it.
    shutil.copytree(".", "../moved", ignore=shutil.ignore_patterns("job-inputs.json", ".super*"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("../moved")
        assert [job.status for job in aw.sweep("grid.toml", jobs=0)] == ["done", "done"]
        assert not list(Path().rglob(".superseded"))
        for path in Path().rglob("job-inputs.json"):
            path.unlink()
        Path("W.TOML").write_text(FILES["W.TOML"])
        aw.sweep("grid.toml", jobs=0)
        assert read_rows(score.folder / "episodes.jsonl")[0]["policy_hash"] == old["policy_hash"]


def test_a_job_without_hashes_is_kept_while_its_files_are_older(scoring, write):
    text = '[collect.c]\ntask = "toy-dot"\npolicy = "random"\nframes = 20\ntuples = "W.TOML"'
    (job,) = aw.sweep(write(text), jobs=0)
    (job.folder / "job-inputs.json").unlink()
    before = stamps()
    aw.sweep("grid.toml", jobs=0)
    assert stamps() == before
    edit("W.TOML")
    aw.sweep("grid.toml", jobs=0)
    assert (job.folder / ".superseded/1/frames.h5").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"task": '"mine:Robot"'},
        {"task": '"mine:Robot-v0"'},
        {"policy": '"mine:act"'},
        {"adapter": '"mine:restore"'},
        {"suites": '["video-hard+mine:dim@0.5"]'},
        {"suites": '["coded.toml"]'},
        {"task": '"Pendulum-v1"', "masks": '"mine:masks"'},
        {"task": '"Pendulum-v1"', "preprocess": '"mine:wrap"'},
    ],
)
def test_a_dry_run_names_the_code_and_imports_none(scoring, write, capsys, options):
    write("open('imported', 'w')", "mine.py")
    assert main(["sweep", str(scoring(options)), "--dry-run"]) == 0
    assert "grid.toml names Python code: mine:" in capsys.readouterr().err
    assert not Path("imported").exists()
    Path("mine.py").unlink()
    with pytest.raises(aw.InputError, match="no module for mine:"):
        aw.sweep("grid.toml", dry_run=True)


def test_code_is_named_before_it_is_imported(scoring, write, capsys):
    write("import sys; print('imported', file=sys.stderr)", "mine.py")
    assert main(["sweep", str(scoring({"policy": '"mine:act"'}))]) == 2
    assert "now imported: mine:act.\nimported" in capsys.readouterr().err


def test_a_suite_file_names_its_code_before_it_is_imported(scoring, write, caplog):
    write("raise ValueError", "mine.py")
    with pytest.raises(aw.InputError, match="ValueError"):
        aw.Stream("coded.toml")
    assert "coded.toml names Python code, which is now imported: mine:dim." in caplog.text


def test_only_the_command_can_grant_trust(scoring):
    with pytest.raises(aw.InputError, match=r"cannot grant `trust`.*--trust"):
        aw.sweep(scoring({"variants.a.trust": "true"}), trust=True, dry_run=True)
    assert "trust" not in aw.sweep(scoring({}), dry_run=True)[0].arguments
    (job,) = aw.sweep(scoring({}), trust=True, dry_run=True)
    assert job.arguments["trust"] is True
    assert "trust" not in job.identity
