import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("chaos.py")
# Mounts a small file system that only the trials see.
MOUNTING = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none "$0" && exec "$@"']


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, signals and limits")
@pytest.mark.parametrize(("seed", "disk"), [(0, "size limit"), (1, "small file system")])
def test_no_fault_loses_work_or_changes_the_result(seed, disk, tmp_path):
    prefix = [*MOUNTING, tmp_path] if disk == "small file system" else []
    if prefix and subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs user namespaces")
    command = [*prefix, sys.executable, SCRIPT, tmp_path, str(seed), "2"]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}  # a fork has no pool of threads
    printed = subprocess.check_output(command, env=variables, text=True)
    trials = list(map(json.loads, printed.splitlines()))
    assert [trial for trial in trials if "failure" in trial] == []
    assert sum(trial["hit"] for trial in trials) >= 100
