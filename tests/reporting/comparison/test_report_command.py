"""`allweather report`, as its users meet it."""

import csv
import json
import shutil
import subprocess

import pytest

import allweather as aw
from allweather.cli import main
from allweather.reporting.curves import find_curves, group_curves

ODD = "=1+1,<b>|[a](b) $x_{ \\input{z} % 中\n"


@pytest.fixture
def run(tmp_path):
    return lambda *sources: main(
        ["report", *map(str, sources or [tmp_path / "runs"]), "--out", str(tmp_path / "out")]
    )


@pytest.fixture
def read(tmp_path):
    def content(name):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        return list(csv.DictReader(text.splitlines())) if name.endswith(".csv") else text

    return content


def train(folder, points, seed=0, version=1, **settings):
    config = {"agent": "drqv2", "task": "toy-dot", "seed": seed, **settings}
    saved = {"format": version, "job": "train", "config": config}
    saved["provenance"] = {"hardware": "a CPU"}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(saved))
    log = [{"stage": "policy", "seconds": 1, "env_steps": 0, **point} for point in points]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))


def test_it_gives_an_evaluations_own_figures(tmp_path, read):
    result = aw.evaluate("toy-dot", "random", episodes=3, out=tmp_path / "runs", video=False)
    assert aw.report(tmp_path / "runs", tmp_path / "out") == tmp_path / "out" / "report.html"
    figures = {
        row["measure"]: (float(row["value"]), (float(row["low"]), float(row["high"])))
        for row in read("tables.csv")
        if (row["suite"], row["statistic"]) == ("vdcs", "mean")
    }
    score = result.score("vdcs")
    assert figures["return"] == (score.mean.value, pytest.approx(score.mean.interval))
    assert figures["recovery"] == (score.recovery.value, pytest.approx(score.recovery.interval))


def test_all_formats_hold_ours_and_the_published(rows, save, run, read):
    save("a", rows([800]), rows([600], "vdcs", "dmc"), rows([200], task="hopper-hop"))
    assert run() == 0
    for name in ("report.html", "tables.md", "tables.tex"):
        assert all(w in read(name) for w in ("75.0", "SimGRL", "published", "distilled", "1 of 2"))
    means = [r for r in read("tables.csv") if not r["task"] and r["statistic"] == "mean"]
    assert [[r[key] for key in ("measure", "value", "tasks", "of_tasks")] for r in means] == [
        ["return", "500.0", "2", "2"],
        ["return", "600.0", "1", "2"],
        ["recovery", "0.75", "1", "2"],
    ]
    theirs = {(r["table"], r["task"], r["method"], r["measure"]): r for r in read("published.csv")}
    assert theirs["Table 1", "walker-walk", "SODA", "return"]["published_value"] == "171"
    assert theirs["Table 6", "", "ACO-MoE", "recovery"]["published_value"] == "0.953"


def test_names_stay_text(rows, save, run, read, tmp_path):
    save("a", rows([-2.5], "@x", "-a", policy=ODD, task=ODD))
    train(tmp_path / "runs" / "b", [{"return": 1}], agent=ODD)
    assert run() == 0
    assert "<b>" not in read("report.html")
    assert "=1+1,&lt;b&gt;" in read("report.html")
    row = read("tables.csv")[0]
    names = [row[key] for key in ("method", "suite", "adapter", "value")]
    assert names == ["'" + ODD.strip(), "'@x", "'-a", "-2.5"]
    assert r"=1+1,\<b\>\|\[a\](b) \$x\_{ \\input{z} % 中" in read("tables.md")
    assert r"\$x\_\{ \textbackslash{}input\{z\} \% 中" in read("tables.tex")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX")
def test_the_latex_compiles(rows, save, run, tmp_path):
    save("a", rows([8, 9], policy=ODD), rows([-6, 7], "vdcs", '[*]#&~^"`é', policy=ODD))
    assert run() == 0
    command = ["pdflatex", "-draftmode", "-interaction=nonstopmode", "-halt-on-error", "tables.tex"]
    done = subprocess.run(command, cwd=tmp_path / "out", capture_output=True)
    assert done.returncode == 0, done.stdout[-500:]


def test_windows_files_stopped_jobs_and_other_logs_do_no_harm(rows, save, run, read, capsys):
    path = save("a", rows([1, 2, 6]), method="mine")
    for file, end in ((path, b'{"task": "wal'), (path.with_name("labels.json"), b"")):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + end)
    save("diverged", rows([1, float("nan")]), method="diverged")
    save("started", method="failed")
    save("cut").write_text('{"format": 1, "ta')
    save("a/.episodes.partial.jsonl", rows([50], seed=1))
    save("binary.jsonl").write_bytes(b"\xff\x00\n[1]\n")
    other = save("scores.jsonl", [{"suite": "clean", "psnr": 3}])
    train(other.parent / "untrained", [])
    assert run(other.parent, other) == 0
    assert {(row["method"], row["value"]) for row in read("tables.csv")} == {("mine", "3.0")}
    for told in (capsys.readouterr().err, read("report.html")):
        assert told.count("Skipped the half-written last row") == 2
        assert told.count("holds no episodes") == 1
        assert told.count("line 2 is not finite") == 1


@pytest.mark.parametrize(
    ("change", "labels", "error"),
    [
        ({"return": "high"}, {}, "its return is 'high'"),
        ({"format": 2}, {}, "newer allweather"),
        ({}, {"method": 3}, "method must be text"),
    ],
)
def test_bad_files_are_named(rows, save, run, capsys, change, labels, error):
    path = save("a", rows([1], **change), **labels)
    assert run() == 2
    told = capsys.readouterr().err
    assert error in told
    assert str(path.parent) in told


def test_bad_sources_are_refused(rows, save, run, capsys, tmp_path, monkeypatch):
    assert run(tmp_path / "nowhere") == run(tmp_path) == 2
    monkeypatch.setattr("allweather.reporting.comparison.episodes.MAX_MIB", 0)
    assert run(save("a", rows([1]))) == 2
    told = capsys.readouterr().err
    assert all(words in told for words in ("no folder", "no finished episode", "at most 0"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["report.html", "tables.csv", "tables.md", "tables.tex"])
def test_other_work_is_never_overwritten(rows, save, run, tmp_path, name):
    save("a", rows([1]))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert run() == 2
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_a_new_report_leaves_no_table_of_the_last(rows, save, run, tmp_path):
    assert run(save("a", rows([1], "vdcs"))) == run() == 0
    (tmp_path / "out" / "tables.md").write_text("mine")
    train(tmp_path / "train", [{"return": 1}])
    assert run(tmp_path / "train") == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"report.html", "tables.md"}


def test_curves_take_labels_and_offline_runs(tmp_path):
    for seed in (0, 1):
        train(tmp_path / str(seed), [{"return": 1}], seed, adapter=f"weights{seed}")
        (tmp_path / str(seed) / "labels.json").write_text('{"format": 1, "method": "ours"}')
    train(tmp_path / "off", [{"updates": 70, "eval_return": 2}], task="walker-walk", data="abc")
    labelled, offline = group_curves(find_curves([tmp_path]))
    assert (labelled.label, len(labelled.curves)) == ("ours", 2)
    assert (offline.curves[0].axis, offline.curves[0].steps.tolist()) == ("updates", [70])


def test_runs_of_both_formats_are_pooled_as_seeds(tmp_path):
    train(tmp_path / "old", [{"return": 1}], seed=0, version=1, target_rate=0.01)
    train(tmp_path / "new", [{"return": 3}], seed=1, version=2, tau=0.01)
    train(tmp_path / "other", [{"return": 5}], seed=2, version=1, target_rate=0.5)
    groups = group_curves(find_curves([tmp_path]))
    assert {group.label: [curve.seed for curve in group.curves] for group in groups} == {
        "drqv2, tau 0.01": [0, 1],
        "drqv2, tau 0.5": [2],
    }


def test_probes_are_pooled_over_seeds_and_not_over_suites(run, read, tmp_path):
    for weights, suite, score in (("a", "vdcs", 0.2), ("b", "vdcs", 0.6), ("c", "rain", 0.9)):
        config = dict.fromkeys(["clips", "adapter", "policy", "data", "frames", "episode_steps"])
        config |= {"agent": "belief", "task": "toy-dot", "weights": weights, "suite": suite}
        saved = {
            "probe-config.json": {"format": 1, "config": config},
            "probe.json": {"noise": {"mode": score}},
            "labels.json": {"format": 1, "method": "guided", "adapter": None},
        }
        (tmp_path / "runs" / weights).mkdir(parents=True)
        for name, content in saved.items():
            (tmp_path / "runs" / weights / name).write_text(json.dumps(content))
    assert run() == 0
    assert "| guided (suite vdcs) | noise | 2 | 0.40 (0.20 to 0.60) |" in read("tables.md")
    assert "| guided (suite rain) | noise | 1 | 0.90 |" in read("tables.md")
