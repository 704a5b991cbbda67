"""What a sweep file means, and how a wrong one is refused. No job runs here."""

import inspect
import re
from pathlib import Path
from unittest import mock

import pytest

import allweather as aw
from allweather.agents.registry import AGENTS, get_agent
from allweather.cli import main
from allweather.compute.weights import SHIPPED
from allweather.envs import make
from allweather.fitting.recipe import PRESETS
from allweather.workflows import evaluate
from allweather.workflows.sweep import checks, file, run

TRAIN = '[train.a]\nagent = "drqv2"\ntask = "toy-dot"\n'
SCORE = '[evaluate.e]\ntask = "toy-dot"\npolicy = "random"\n'
FRAMES = '[collect.c]\ntask = "toy-dot"\npolicy = "random"\n'
GRID = """
[train.agents]
grid.agent = ["drqv2", "belief"]
grid.task = ["toy-dot", "cup-catch"]
grid.seed = [0, 1]
size = 64

[collect.frames]
policy = "@agents"

[fit.own]
data = "@frames"

[fit.joint]
data = ["@frames"]

[evaluate.scores]
policy = "@agents"
grid.adapter = ["@own", "@joint", "none"]
"""


@pytest.fixture
def plan(write):
    def plan(text, stage=None, **arguments):
        jobs = aw.sweep(write(text), dry_run=True, **arguments)
        assert not Path("runs").exists()
        return [job for job in jobs if stage in (None, job.stage)]

    return plan


def test_a_job_meets_only_those_of_its_own_task_and_descent(plan):
    jobs = plan(GRID)
    (joint,) = [job for job in jobs if job.stage == "joint"]
    scores = [job for job in jobs if job.stage == "scores"]
    assert (len(jobs), len(scores), len(joint.needs)) == (8 + 8 + 8 + 1 + 24, 24, 8)
    for job in scores:
        policy, adapter = job.options["policy"], job.options["adapter"]
        assert job.options["task"] == policy.task
        assert adapter in (None, joint) or adapter.needs[0].needs == [policy]
        assert all(jobs.index(need) < jobs.index(job) for need in job.needs)
    assert {(job.method, job.adapter) for job in scores} == {
        (agent, adapter)
        for agent in ("drqv2", "belief")
        for adapter in (f"own, data={agent}", "joint", None)
    }
    assert [job.options["seed"] for job in jobs if job.stage == "frames"] == [0, 1] * 4


def test_folders_keep_their_names_in_every_release(plan):
    ids = [job.id for job in plan(GRID) if job.task is None or job.name.endswith("seed=1")]
    assert [name for name in ids if "drqv2" not in name and "toy" not in name] == [
        "agents/ball-in-cup-catch_belief_seed=1",
        "frames/ball-in-cup-catch_belief_seed=1",
        "own/ball-in-cup-catch_belief_seed=1",
        "joint/all",
        "scores/ball-in-cup-catch_belief_own_seed=1",
        "scores/ball-in-cup-catch_belief_joint_seed=1",
        "scores/ball-in-cup-catch_belief_no-adapter_seed=1",
    ]


def test_more_agents_tasks_and_seeds_rename_no_folder(plan):
    (alone,) = plan(TRAIN)
    assert alone.name in [job.name for job in plan(GRID, "agents")]


def test_a_task_picks_among_earlier_jobs(plan):
    extra = '[fit.each]\ndata = ["@frames"]\ngrid.task = ["toy-dot", "ball_in_cup-catch"]'
    fits = plan(GRID + 'task = "toy-dot"\n' + extra)
    assert {job.task for job in fits if job.stage == "scores"} == {"toy-dot"}
    for fit in (job for job in fits if job.stage == "each"):
        assert [need.task for need in fit.needs] == [fit.task] * 4
        assert "task" not in fit.options


@pytest.mark.parametrize(
    ("text", "methods"),
    [
        (TRAIN + "grid.seed = [0, 1]", ["drqv2", "drqv2"]),
        (TRAIN + "grid.rate = [0.1, 0.2]", ["drqv2, rate=0.1", "drqv2, rate=0.2"]),
        (TRAIN + 'method = "x"\ngrid.stack = [1, 2]', ["x, stack=1", "x, stack=2"]),
        (TRAIN + 'variants = { "a, b" = {}, c = { stack = 2 } }', ["a, b", "c"]),
        (TRAIN + 'method = "x"\nvariants = { a = {}, c = { stack = 2 } }', ["x", "x"]),
        (TRAIN + TRAIN.replace(".a]", ".b]") + 'suite = "rain"', ["drqv2", "drqv2, suite=rain"]),
        (SCORE + 'grid.suites = ["rain", "snow"]', ["random", "random"]),
        (SCORE + "grid.size = [32, 48]", ["random, size=32", "random, size=48"]),
    ],
)
def test_methods_are_told_apart_by_what_varies(plan, text, methods):
    assert [job.method for job in plan(text)] == methods


def test_a_variant_that_sets_the_adapter_names_it(plan):
    text = SCORE + 'variants.whole.adapter = "dmc"\n'
    text += 'variants."no repair" = { adapter = "dmc", adapter_output = "masked" }'
    assert [(j.method, j.adapter) for j in plan(text)] == [
        ("random", "whole"),
        ("random", "no repair"),
    ]


def test_names_become_plain_folders_and_stay_whole_as_labels(plan):
    names = ["../../up", "$(touch x); `y` %j", "<b>&", "..", "雨", "é" * 300]
    jobs = plan(TRAIN + "".join(f'variants."{name}" = {{}}\n' for name in names))
    assert [job.method for job in jobs] == names
    for job in jobs:
        assert re.fullmatch(r"\w[\w.=-]*", job.name)
        assert len(job.name.encode()) <= 160


def test_the_reduced_form_replaces_an_option_wherever_it_stands(plan):
    text = """
    [train.a]
    grid.task = ["walker-walk", "cheetah-run"]
    minutes = 60
    variants.big = { agent = "dreamerv3", preset = "200m" }
    variants.other = { agent = "tia" }
    [reduced.train.a]
    task = "toy-dot"
    preset = "debug"
    minutes = "none"
    """
    assert len(plan(text)) == 4
    jobs = plan(text, reduced=True)
    assert [job.options for job in jobs] == [
        {"task": "toy-dot", "preset": "debug", "minutes": None, "agent": agent}
        for agent in ("dreamerv3", "tia")
    ]
    assert jobs[0].out == Path("runs/grid-reduced")


def test_included_stages_run_only_as_far_as_they_are_needed(plan, write):
    write('out = "runs/both"\n' + GRID, "parts/base.toml")
    write('include = "base.toml"\nstages = "own"', "parts/other.toml")
    mine = 'include = ["parts/base.toml", "parts/other.toml"]\n'
    jobs = plan(mine + '[probe.p]\nrun = "@agents"\ntask = "toy-dot"')
    assert [job.stage for job in jobs] == ["agents"] * 4 + ["p"] * 4
    assert jobs[0].out == Path("runs/both")
    assert {job.stage for job in plan('include = "parts/other.toml"')} == {
        "agents",
        "frames",
        "own",
    }
    assert {job.stage for job in plan(mine, stages=["frames"])} == {"agents", "frames"}


def test_backgrounds_go_to_the_jobs_that_show_clips(plan, walker_frames):
    from PIL import Image

    for clip in range(12):
        Path(f"clips/{clip}").mkdir(parents=True)
        for frame in range(2):
            Image.fromarray(walker_frames[frame] + clip).save(f"clips/{clip}/{frame}.png")
    text = TRAIN + 'grid.suite = ["rain", "video-hard"]\n[probe.p]\nrun = "@a"'
    jobs = plan(text, backgrounds="clips")
    assert [job.options.get("backgrounds") for job in jobs] == [None, "clips"] * 2
    desk = TRAIN.replace("toy-dot", "robodesk-tv") + "grid.env_kwargs = [{}, { video = false }]"
    assert [j.options.get("backgrounds") for j in plan(desk, backgrounds="clips")] == [
        "clips",
        None,
    ]
    with pytest.raises(aw.InputError, match="nowhere"):
        plan(text, backgrounds="nowhere")
    with pytest.raises(aw.InputError, match="No job here shows clips"):
        plan(TRAIN, backgrounds="clips")


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(plan):
    saved = b"\xef\xbb\xbf" + GRID.replace("\n", "\r\n").encode()
    assert [(j.id, j.identity) for j in plan(saved)] == [(j.id, j.identity) for j in plan(GRID)]


TEN = list(range(1, 11))
WRONG = [
    ("", "has no stage"),
    ("[train.a", "not valid TOML"),
    ("x = " + "[" * 5000, "not valid TOML"),
    ((TRAIN + "# café").encode("cp1252"), "Save it as UTF-8"),
    ("#" * 2**20 + "\n", "over 1 MiB"),
    ("format = 2\nnovel = 1\n" + TRAIN, "Upgrade allweather"),
    ("out = 3\n" + TRAIN, "`out` must be"),
    ('out = "a\\u0000"\n' + TRAIN, "null character"),
    ('include = "grid.toml"\n' + TRAIN, "includes itself"),
    ('include = "gone.toml"\n' + TRAIN, "gone.toml cannot be read"),
    ('stages = ["ee"]\n' + SCORE, "Did you mean e?"),
    ("[evalute.e]", "Did you mean evaluate?"),
    ('[train]\nagent = "drqv2"', "as in [train.main]"),
    ('[[train]]\nagent = "drqv2"', "single brackets"),
    ('[train."../a"]', "A stage's name is"),
    (TRAIN + SCORE.replace(".e]", ".a]"), "The stage name a is taken"),
    (
        TRAIN + "env-steps = 5",
        "[train.a]: Unknown key for drqv2 'env-steps'. Did you mean env_steps",
    ),
    (TRAIN + "grid.sed = [1]", "Did you mean seed"),
    (TRAIN + "gird.seed = [1]", "Did you mean grid"),
    (TRAIN + "variants.x = { kl_shapes = false }", "Unknown key for drqv2 'kl_shapes'"),
    (TRAIN.replace("agent", "agnet"), "Is 'agnet' meant"),
    (TRAIN.replace('"drqv2"', '["drqv2", "svea"]'), "write grid.agent"),
    (TRAIN.replace("drqv2", "dreamer"), "Did you mean dreamerv3"),
    (TRAIN.replace("toy-dot", "walker-wlak"), "Did you mean walker-walk"),
    (TRAIN.replace("toy-dot", "Nowhere-v3"), "Nowhere"),
    (TRAIN.replace('"toy-dot"', '""'), "Unknown task ''"),
    (TRAIN + "seed = [0, 1]", "write grid.seed"),
    (TRAIN + "seed = true", "seed must be a whole number"),
    (TRAIN + "seed = -1", "at least 0"),
    (TRAIN + "seed = 2026-01-01", "a date"),
    (TRAIN + "env_steps = 1e6", "env_steps must be a whole number"),
    (TRAIN + "rate = 7", "rate must be a number in [0, 1]"),
    (TRAIN + "rate = nan", "nan"),
    (TRAIN + 'preset = "smal"', "Did you mean small"),
    (TRAIN + 'scene = "ful"', "Did you mean full"),
    (TRAIN + 'suite = "vdsc"', "Did you mean vdcs"),
    (TRAIN + 'device = "gpu"', "Unknown device"),
    (TRAIN + 'init = "runs/gone"', "There is no init"),
    (TRAIN + 'out = "x"', "does not take `out`"),
    (TRAIN.replace("drqv2", "belief") + "size = 84", "32, 64 or 96 px"),
    (TRAIN + "grid.seed = []", "one or more values"),
    (TRAIN + "grid.seed = [1, 1]", "would share the folder"),
    (TRAIN + "variants = { a = {}, A = {} }", "would share the folder"),
    (TRAIN + 'grid.task = ["toy-dot"]', "both in the grid and outside"),
    (TRAIN + "".join(f"grid.{k} = {TEN}\n" for k in "abcdefghij"), "at most 10,000 jobs"),
    (TRAIN + 'init = "@b"\n' + TRAIN.replace(".a]", ".b]") + 'init = "@a"', "a needs b needs a"),
    (TRAIN + '[evaluate.e]\npolicy = "@aa"', "Did you mean a?"),
    (TRAIN + SCORE + 'adapter = "@a"', "adapter takes a stage of fit"),
    (TRAIN + '[evaluate.e]\npolicy = "@a"\ntask = "cheetah-run"', "No job of @a goes with"),
    (TRAIN + '[evaluate.e]\npolicy = ["@a"]', "write grid.policy"),
    ('[evaluate.e]\ntask = "toy-dot"', "`policy` is missing"),
    (SCORE.replace("random", "reference"), "No reference policy ships for toy-dot"),
    (SCORE.replace("random", "runs/gone"), "There is no policy"),
    (SCORE + 'adapter = "dcm"', "There is no adapter"),
    (SCORE + 'adapter_output = "masked"', "needs an adapter"),
    (SCORE + 'suites = ["rain@2"]', "in [0, 1]"),
    (SCORE + "episodes = 0", "from 1 to 10000"),
    (SCORE + 'adapter = ""', "`adapter` is empty"),
    (SCORE + "max_steps = 5", "is for a Gymnasium id"),
    ("[fit.f]", '--videos. In a sweep file, write flags as in data = ["@frames"]'),
    ('[fit.f]\ndata = "grid.toml"\nsteps = 5\nminutes = 1', "not both"),
    ('[fit.f]\ndata = "grid.toml"\nablation = "mask_only"', "Did you mean mask-only"),
    (FRAMES + '[fit.f]\ndata = "@c"\ninit = "dcm"', "There is no adapter 'dcm'"),
    (FRAMES + '[fit.f]\ndata = "@c"\nspecialist = "dmx"', "There is no adapter 'dmx'"),
    (FRAMES + '[fit.f]\ndata = "@c"\ninit = "hf:a/b"\ntask_heads = true', "init fixes the shape"),
    (TRAIN.replace("drqv2", "belief") + 'guide = "dmx"', "A guide is simulator or an adapter"),
    (TRAIN + '[evaluate.e]\npolicy = "@a"\nsize = 48', "takes frames of size"),
    (TRAIN + '[probe.p]\nrun = "@a"\nframes = 0', "from 1 to 200000"),
    (TRAIN + '[probe.p]\nrun = "@a"\nsuite = "rian"', "Did you mean rain"),
    (TRAIN + '[probe.p]\nrun = "@a"\npolicy = "gone"', "There is no policy 'gone'"),
    (TRAIN + '[probe.p]\nrun = "@a"\nbackgrounds = "."', "holds no clip"),
    (TRAIN + "size = false", 'For None, write "none"'),
    (SCORE + 'severities = [0.5]\nsuites = ["clean"]', "have none"),
    (SCORE + "[reduced.evaluate.ee]", "Did you mean evaluate.e "),
    (SCORE + "[reduced.evaluate.e]\nepisode = 1", "In the reduced form of grid.toml"),
    ('[slurm]\npartiton = "a"\n' + SCORE, "Did you mean partition"),
    ('[slurm]\npartition = "a\\nrm x"\n' + SCORE, "one line of text"),
    (SCORE + 'slurm.sbatch."a b" = 1', "long options"),
    (SCORE + 'slurm.minutes = "1:00"', "slurm.minutes must be a whole number"),
]


@pytest.mark.parametrize(("text", "message"), WRONG, ids=[message for _, message in WRONG])
def test_a_wrong_file_is_one_line_and_nothing_starts(write, capsys, text, message):
    if isinstance(text, str) and text.startswith("[") and "[slurm]" not in text:
        text = SCORE.replace(".e]", ".fine]") + text  # a stage that could start
    assert main(["sweep", str(write(text))]) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert not Path("runs").exists()


def test_a_dry_run_lists_each_job_on_a_line(write, capsys):
    assert main(["sweep", str(write(TRAIN + '[evaluate.e]\npolicy = "@a"')), "--dry-run"]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["pending", "train", "a/toy-dot_drqv2_seed=0", "drqv2"],
        ["pending", "evaluate", "e/toy-dot_drqv2_seed=0", "drqv2", "a"],
        ["2", "pending,", "in", "runs/grid."],
    ]
    assert main(["sweep", "grid.toml", "--reduced"]) == 2
    assert "no reduced form" in capsys.readouterr().err


def test_a_missing_simulator_stops_a_run_but_not_a_dry_one(plan, monkeypatch):
    monkeypatch.setattr(make, "_shipped_task", make._simulator_task)  # which has no cache
    monkeypatch.setattr("allweather.envs.requirements.installed", lambda package: None)
    assert plan('[train.a]\nagent = "distill"\ntask = "robosuite-lift"\nteacher = "script"')
    with pytest.raises(aw.AllweatherError, match="needs robosuite"):
        aw.sweep("grid.toml")
    assert not Path("runs").exists()


def test_a_missing_simulator_stops_slurm_but_a_missing_opengl_does_not(plan, monkeypatch, caplog):
    def refuse(*arguments):
        raise aw.AllweatherError("No OpenGL.")

    monkeypatch.setattr(checks, "find_task", refuse)
    monkeypatch.setattr(run, "Slurm", lambda *arguments: None)
    assert plan(GRID)
    assert "toy-dot are checked only in part" in caplog.text
    assert run.resolve("grid.toml", slurm=True).jobs
    with pytest.raises(aw.AllweatherError, match="No OpenGL"):
        run.resolve("grid.toml")
    monkeypatch.setattr("allweather.envs.requirements.installed", lambda package: None)
    with pytest.raises(aw.AllweatherError, match="needs dm_control"):
        run.resolve("grid.toml", slurm=True)
    with pytest.raises(aw.InputError, match="Did you mean small"):
        plan(TRAIN + 'preset = "smal"')


def test_checking_downloads_nothing_and_opens_no_zip(plan, write, monkeypatch):
    monkeypatch.delattr("allweather.adapter.runtime._download")
    write("no zip", "model.zip")
    zipped = 'task = "toy-dot"\npolicy = "model.zip"\nvecnormalize = "model.zip"\n'
    text = f"""
    [collect.c]
    {zipped}
    [fit.f]
    data = "@c"
    variants = {{ a.init = "hf:a/b", b.specialist = "hf:a/b" }}
    [evaluate.e]
    {zipped}
    adapter = "hf:a/b"
    adapter_output = "masked"
    """
    assert len(plan(text + TRAIN.replace("drqv2", "belief") + 'guide = "hf:a/b"')) == 5


def test_options_that_need_a_later_result_are_not_refused(plan):
    text = """
    [train.student]
    agent = "distill"
    task = "toy-dot"
    [train.rehearsed]
    agent = "distill"
    teacher = "@student"
    teacher_share = 0
    rehearse = true
    jitter = 0.5
    [collect.c]
    policy = "@student"
    tuples = "rain"
    [fit.f]
    data = "@c"
    batch_size = 100_000_000
    device = "cuda:7"
    [train.offline]
    agent = "belief"
    data = "@c"
    updates = 5
    guide = "@f"
    [probe.p]
    run = "@offline"
    data = "@c"
    """
    assert len(plan(text)) == 6
    with pytest.raises(aw.InputError, match="no CUDA device 'cuda:7'"):
        run.resolve("grid.toml")


def test_a_probe_of_a_finished_run_is_checked_against_it(plan):
    policy = SHIPPED / "policies" / "cartpole-swingup.safetensors"
    text = f'[probe.p]\nrun = "{policy}"\n'
    assert plan(text + 'policy = "random"')
    with pytest.raises(aw.InputError, match="was made for cartpole-swingup"):
        plan(text + 'task = "toy-dot"')


def test_jobs_that_differ_only_in_their_seed_are_resolved_once(plan):
    with mock.patch.object(evaluate, "resolve", wraps=evaluate.resolve) as resolve:
        resolve.__signature__ = inspect.signature(aw.evaluate)
        assert len(plan(TRAIN + 'grid.seed = [0, 1, 2]\n[evaluate.e]\npolicy = "@a"')) == 6
    assert resolve.call_count == 1


def test_every_option_has_a_type_that_a_file_can_give():
    stages = [("train", {"agent": agent}, get_agent(agent).presets["default"]) for agent in AGENTS]
    stages += [("fit", {}, PRESETS["compact"]), ("collect", {}, None)]
    stages += [("evaluate", {}, None), ("probe", {}, None)]
    for command, fixed, preset in stages:
        for key in file._hints(command, preset and type(preset)):
            with pytest.raises(aw.InputError, match=r"must be (?!.*another type)|Unknown"):
                file.read_options(command, fixed | {key: [[[]]]})
