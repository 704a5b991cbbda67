from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from allweather.cli import main
from allweather.core.files import read_rows
from allweather.media.panels import write_clip

pytest.importorskip("av")


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(Path("in/b.mp4"), np.full((4, 16, 16, 3), 128, np.uint8), 10)


def test_it_loads_no_simulator(python):
    result = python(
        "import sys\nfrom allweather.cli import main\n"
        "assert main('corrupt in/b.mp4 wet.mp4 --suite rain --seed 7'.split()) == 0\n"
        "assert not {'mujoco', 'dm_control', 'OpenGL', 'glfw'} & set(sys.modules)\n"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "Saved wet.mp4 (4 frames) and wet.mp4.jsonl.\n"
    rows = read_rows(Path("wet.mp4.jsonl"))
    assert [(row["corruption"], row["seed"]) for row in rows] == [("rain", 7)] * 4


def test_a_bad_file_fails_the_run_at_its_end(capsys):
    Path("in/a.mp4").write_text("junk")
    assert main(["corrupt", "in", "out"]) == 2
    out, err = capsys.readouterr()
    assert "Saved out/b.mp4" in out
    assert "in/a.mp4 cannot be read as a video" in err
    assert err.endswith("Error: 1 file failed, as told above: in/a.mp4\n")
    Path("in/a.mp4").unlink()
    assert main(["corrupt", "in", "out"]) == 0
    assert capsys.readouterr().out == "Kept 1 file from an earlier run.\n"


def test_a_notice_that_repeats_is_counted(capsys):
    for index in range(8):
        Image.new("RGBA", (8, 8)).save(f"in/{index}.png")
    assert main(["corrupt", "in", "out", "--suite", "clean"]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Warning: in/0.png: the alpha channel was dropped."
    assert lines[5:] == ["Warning: In 3 more files, the alpha channel was dropped."]
