import os
import signal
import subprocess
import sys

import pytest

from allweather import InputError
from allweather.core import machine

V1 = "4:cpu,cpuacct:/other\n3:memory:/slurm/job/step\n0::/\n"
V2 = "0::/slurm/job/step\n"


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        (V2, {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 4000}),
        (V2, {"slurm/job/step/memory.max": 4000, "slurm/other/memory.max": 1, "memory.max": 9000}),
        ("0::/\n", {"memory.max": 4000}),
        (V1, {"memory/slurm/job/memory.limit_in_bytes": 4000, "other/memory.max": 1}),
        (V1, {"memory/memory.limit_in_bytes": 4000}),  # a container sees its own group as the root
    ],
)
def test_the_memory_limit_is_the_least_of_the_jobs_cgroups(own, limits, tmp_path, monkeypatch):
    for name, content in {"own": own, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert machine.memory_limit() == 4000
    with pytest.raises(InputError, match="three quarters"):
        machine.check_fits("It", 3001, "")


HUNG = """
import ctypes, os, subprocess

def hang():
    subprocess.Popen(["sleep", "200"])
    print(os.getpid(), flush=True)
    ctypes.PyDLL(None).sleep(200)  # it keeps the interpreter's lock
"""


@pytest.mark.skipif(sys.platform == "win32", reason="process groups")
def test_a_hung_child_and_its_own_children_end_with_a_killed_parent(tmp_path):
    (tmp_path / "hung.py").write_text(HUNG)
    code = "import hung, allweather.core.machine as m; m.start_python(hung.hang, {}).wait()"
    parent = subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE)
    child = int(parent.stdout.readline())
    parent.kill()
    try:
        # The pipe ends only when all three have.
        assert parent.communicate(timeout=60)[0] == b""
    except subprocess.TimeoutExpired:
        os.killpg(child, signal.SIGKILL)
        raise
