"""Real installs in fresh environments. They download several GB, and skip a missing Python.

uv prepares the environment that a user would have. pip then adds allweather, as the README says.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs a shell")]

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
(TESTED_TORCH,) = re.findall(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.M)
WALK = "allweather preview --task walker-walk --policy reference --adapter dmc --out walker.png"
# This renders and then optimises, which brings Mesa's LLVM and Triton's together.
TRAIN = "allweather train drqv2 --task walker-walk --preset debug --out walker"
TRACK = """
import numpy as np
from allweather.agents.ftr import Sam2
sam, frame = Sam2(points=1), np.zeros((8, 8, 3), np.uint8)
sam(frame)
assert sam.track(frame, np.ones((1, 8, 8), bool))(frame).shape == (8, 8)
"""


class Environment:
    """A virtual environment in a folder, where its commands also run."""

    def __init__(self, folder, version, packages):
        self._folder = folder
        pyenv = map(str, Path.home().glob(".pyenv/versions/*/bin"))
        self._path = os.pathsep.join([str(folder / "venv/bin"), *pyenv, os.environ["PATH"]])
        uv = f"{sys.executable} -m uv --no-python-downloads"
        if self.run(f"{uv} python find --no-project {version}", check=False).returncode:
            pytest.skip(f"needs Python {version}")
        self.run(f"{uv} venv --no-project --seed --python {version} venv")
        (folder / "packages.txt").write_text("\n".join(packages))
        self.run(f"{uv} pip install --python venv --requirement packages.txt")

    def run(self, command, check=True):
        ours = ("PYTHON", "MUJOCO_GL", "PYOPENGL")
        variables = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
        variables |= {"PATH": self._path, "PIP_NO_COMPILE": "0"}  # to pip, this means no compiling
        result = subprocess.run(
            command, shell=True, cwd=self._folder, env=variables, capture_output=True, text=True
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def versions(self):
        listed = json.loads(self.run("pip list --format json").stdout)
        return {package["name"].lower(): package["version"] for package in listed}

    def install_and_use(self, extras):
        """Adds allweather and then its extras, which must replace nothing. Returns the versions."""
        before = self.versions()
        self.run(f"pip install '{ROOT}'")
        self.run("pip check")
        # pip heeds only the packages that it is given, and one that onnx needs prefers NumPy 2.
        self.run(f"pip install '{ROOT}{extras}' --requirement packages.txt")
        after = self.versions()
        print(*(f"{name}=={version}" for name, version in after.items()))
        assert before.items() <= after.items()
        self.run("pip check")
        self.run(f"python '{Path(__file__).with_name('workout.py')}'")
        return after


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def test_beside_lerobot(folder):
    env = Environment(folder, "3.12", ["lerobot[dataset]", TESTED_TORCH])
    assert "lerobot" in env.install_and_use("[onnx]")
    env.run(WALK)
    env.run("python -c 'import allweather.media.video, av, lerobot.datasets.lerobot_dataset'")


def test_with_the_robot_learning_stack(folder):
    packages = ["lerobot[dataset]", "minari[create]", "gym-pusht", "pymunk<7", "pytest"]
    env = Environment(folder, "3.12", [*packages, f"{ROOT}[openpi]"])
    env.run("pip install --no-deps openpi-client")  # it would lower NumPy
    env.run(f"SDL_VIDEODRIVER=dummy python '{Path(__file__).with_name('robot_stack.py')}'")


def test_beside_openpi_client(folder):
    env = Environment(folder, "3.11", ["openpi-client", TESTED_TORCH])
    assert "openpi-client" in env.install_and_use("[onnx]")
    env.run(WALK)
    env.run(TRAIN)
    env.run("python -c 'import openpi_client.websocket_client_policy'")


def test_on_python_3_13_the_named_command_adds_dm_control(folder):
    env = Environment(folder, "3.13", [TESTED_TORCH])
    assert "dm_control" not in env.install_and_use("[onnx]")
    refusal = env.run(WALK, check=False)
    assert refusal.returncode == 2
    env.run(" ".join(refusal.stderr.partition("Run: ")[2].split()))
    env.run(WALK)


def test_at_all_lower_bounds(folder):
    extras = dict(PROJECT["optional-dependencies"])
    del extras["dev"]
    (sam,) = extras.pop("sam")  # It needs a newer huggingface-hub than `hub` does, so it goes last.
    ranges = [line for group in (PROJECT["dependencies"], *extras.values()) for line in group]
    assert all(">=" in line for line in ranges)
    env = Environment(folder, "3.11", [line.replace(">=", "==", 1) for line in ranges])
    assert env.install_and_use(f"[{','.join(extras)}]")["numpy"].startswith("1.")
    env.run(WALK)
    env.run(TRAIN)
    env.run(f"pip install {sam.replace('>=', '==')}")
    env.run(f"python -c '{TRACK}'")
