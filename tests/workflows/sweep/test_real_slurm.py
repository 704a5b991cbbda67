"""Pre-emption, cancelling, limits and time-outs, on a Slurm of one node that the script sets up."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts" / "try-slurm.sh"
PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "mariadbd", "munged", "ip", "unshare")


@pytest.mark.slow
def test_a_sweep_bears_a_real_slurm():
    if not all(map(shutil.which, PROGRAMS)) or os.geteuid() != 0:
        pytest.skip("needs root, and the packages that scripts/try-slurm.sh lists")
    if subprocess.run(["unshare", "--net", "--uts", "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = ["bash", SCRIPT, Path(sys.executable).with_name("allweather")]
    assert subprocess.check_output(command, text=True).endswith("Passed.\n")
