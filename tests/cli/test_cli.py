import functools
import signal
import subprocess
import sys
import time
import timeit
from pathlib import Path

import pytest

import allweather as aw
from allweather.cli import COMMANDS, main
from allweather.core.files import read_json, read_rows


def test_help_and_import_load_nothing_heavy(python):
    result = python(
        "import os, sys\nbefore = dict(os.environ)\n"
        "import allweather.cli\nallweather.cli.main(['--help'])\n"
        "assert not {'torch', 'mujoco', 'numpy', 'tyro', 'rich'} & set(sys.modules)\n"
        "from allweather import *\n"
        "assert not {'mujoco', 'OpenGL', 'av', 'matplotlib'} & set(sys.modules)\n"
        "assert 'MUJOCO_GL' not in os.environ\n"
    )
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, *["distill"] * (command == "train"), "--help"])
    assert stop.value.code == 0
    assert f"allweather {command}" in capsys.readouterr().out


def test_help_for_train_lists_the_agents(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["train", "--help"])
    assert stop.value.code == 0
    assert "dreamerv3" in capsys.readouterr().out


def test_parsing_runs_nothing_and_passes_only_the_settings_that_were_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "harden --task a:b --policy c:d --env-kwargs g=9.8 on=true --experts 1 --no-monitor"
    options = COMMANDS["harden"].parse(line.split()).keywords
    assert options["env_kwargs"] == {"g": 9.8, "on": True}
    assert (options["experts"], options["monitor"], "steps" in options) == (1, False, False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evalute", "Did you mean evaluate"),
        ("evaluate --task walker-wlak --policy reference", "Did you mean walker-walk"),
        ("preview --suite rain@2", "in [0, 1]"),
        ("preview --out a.txt", "Choose from: .png"),
        ("train --task walker-walk", "Name the agent first"),
        ("train distil --task walker-walk --out run", "Did you mean distill"),
        ("fit --data a.h5 --out run --preset small", "compact, moe, paper"),
    ],
)
def test_bad_input_is_one_line_and_status_2(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("short_episodes")
def test_evaluate_prints_a_table_and_the_verdict(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "evaluate --task walker_walk --policy reference --adapter dmc --episodes 1 --no-video"
    assert main(line.split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert ["vdcs", "with", "full"] in [line.split()[:3] for line in lines]
    assert (tmp_path / lines[-1].removeprefix("Report: ")).is_file()


def test_flags_depart_from_the_chosen_preset_and_say_so(small_data, tmp_path, capsys):
    flags = "--preset paper --steps 1 --batch-size 2 --experts 2 --widths 4 4 --suites rain"
    assert main(["fit", "--data", str(small_data), "--out", str(tmp_path), *flags.split()]) == 0
    assert "Preset paper, except widths=(4, 4), experts=2" in capsys.readouterr().err
    saved = read_json(tmp_path / "config.json")
    assert (saved["config"]["rate"], saved["config"]["experts"]) == (1e-4, 2)
    assert saved["provenance"]["command"].endswith(flags)


def test_doctor_and_bench(capsys, monkeypatch):
    def time_once(function, budget):
        return timeit.timeit(function, number=1)

    for module in ("doctor", "bench.run"):
        monkeypatch.setattr(f"allweather.workflows.{module}.seconds_per_call", time_once)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)  # other tests share them
    for count in ("POSES", "STEPS"):
        monkeypatch.setattr(f"allweather.workflows.bench.run.{count}", 2)
    monkeypatch.setattr("allweather.workflows.bench.run.CAMERA_SIZES", [(24, 32)])
    assert main(["doctor"]) == main(["bench", "--seconds", "0.001"]) == 0
    printed = capsys.readouterr().out
    for part in ("Renderer", "Device", "frames/s", "render, fast", "4,890,379", "mean error 0.00"):
        assert part in printed
    assert "stream, 24×32" in printed


def test_an_interrupt_keeps_the_rows_and_prints_no_traceback(tmp_path):
    line = "-m allweather evaluate --task toy-dot --policy random --episodes 9999 --no-video"
    command = [sys.executable, *line.split(), "--batch", "1", "--out", str(tmp_path)]
    rows = tmp_path / "episodes.jsonl"
    # A background job starts with SIGINT ignored, which its children would inherit.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        while process.poll() is None and not (rows.exists() and rows.stat().st_size):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        error = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "the same command carries on" in error
    assert "Traceback" not in error
    assert read_rows(rows)[0]["length"] == 50


def test_a_termination_is_an_interrupt(tmp_path, monkeypatch, capsys):
    rows = tmp_path / "episodes.jsonl"
    reset = aw.Stream.reset

    def terminating(*args, **kwargs):
        if read_rows(rows):
            signal.raise_signal(signal.SIGTERM)
        return reset(*args, **kwargs)

    monkeypatch.setattr(aw.Stream, "reset", terminating)
    line = f"evaluate --task toy-dot --policy random --batch 1 --out {tmp_path}"
    assert main(line.split()) == 130
    error = capsys.readouterr().err
    assert "the same command carries on" in error
    assert "Traceback" not in error
    assert read_rows(rows)[0]["length"] == 50


def test_an_interrupt_inside_compiled_code_is_still_an_interrupt(monkeypatch, capsys):
    def fail(cause):
        def doctor():
            raise SystemError("returned a result with an exception set") from cause

        monkeypatch.setattr("allweather.workflows.doctor.doctor", doctor)
        return main(["doctor"])

    assert fail(KeyboardInterrupt()) == 130
    assert capsys.readouterr().err == "Interrupted.\n"
    with pytest.raises(SystemError):
        fail(ValueError())


def test_evaluate_prints_its_suites_from_worst_to_best(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tutorial = Path(__file__).parents[2] / "docs" / "tutorial.md"
    Path("ranked_ball.py").write_text(tutorial.read_text().split("```python")[1].split("```")[0])
    names = "--task ranked_ball:make --policy ranked_ball:policy"
    assert (
        main(f"evaluate {names} --episodes 2 --no-video --suites jpeg@0.1 low_light".split()) == 0
    )
    assert "by mean alone: low_light, jpeg@0.1." in capsys.readouterr().out
