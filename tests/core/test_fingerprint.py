import functools
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from allweather.core.fingerprint import code_hash, module_hash, partial_hash, path_hash

PROJECT = {
    "mine/__init__.py": "",
    "mine/main.py": """
import dataclasses, enum, functools, logging, pathlib, re, typing
import numpy as np
from . import helper

HERE = pathlib.Path(__file__).parent
log = logging.getLogger(__name__)
WORDS = {"a", "b", "c", re.compile("d")}
Pair = typing.NamedTuple("Pair", [("a", int)])

class Kind(enum.Enum):
    ONE = 1

@dataclasses.dataclass
class Model:
    gain: float = 2.0
    extras: list = dataclasses.field(default_factory=list)

    @functools.cache
    def other(self):
        import late
        return HERE, log, WORDS, Pair, Kind.ONE, np.add, self in {"x", "y", "z"}

    def __call__(self, frame):
        return helper.scale(frame)
""",
    "mine/helper.py": "from deep.er import GAIN\ndef scale(x): return x * GAIN\n",
    "deep/er.py": "GAIN = 2\n",
    "late.py": "raise SystemExit('imported')\n",
    "unrelated.py": "",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "a")
    return tmp_path / "a"


def test_a_folder_is_known_by_its_names_and_bytes(project):
    first = path_hash(project)
    (project / ".DS_Store").write_text("x")
    assert path_hash(shutil.copytree(project, project.with_name("b"))) == first
    (project / "deep/er.py").write_text("GAIN = 3\n")
    second = path_hash(project)
    (project / "deep/er.py").rename(project / "deep/est.py")
    assert len({first, second, path_hash(project)}) == 3
    assert path_hash(project / "unrelated.py") == "e3b0c44298fc"  # SHA-256 of nothing
    assert path_hash(project / "missing") is None


@pytest.mark.parametrize("name", sorted(PROJECT))
def test_a_module_is_known_by_all_that_it_imports(project, name):
    before = module_hash("mine.main:Model")
    (project / name).write_text("# a comment\n\n" + PROJECT[name])
    assert module_hash("mine.main") == before
    (project / name).write_text(PROJECT[name] + "X = 1\n")
    assert (module_hash("mine.main") == before) == (name == "unrelated.py")
    assert "mine" not in sys.modules
    assert module_hash("mine.missing") is None


def test_an_installed_package_is_known_by_its_record(tmp_path, monkeypatch):
    hashes = []
    for number, checksum in enumerate("aab"):
        site = tmp_path / str(number) / "site-packages"
        (site / "their_tools-1.0.dist-info").mkdir(parents=True)
        (site / "their_tools.py").touch()
        record = f"their_tools.py,sha256={checksum},0\n../bin/tool,sha256={number},9\n"
        (site / "their_tools-1.0.dist-info/RECORD").write_text(record)
        monkeypatch.syspath_prepend(site)
        hashes.append(module_hash("their_tools"))
    assert hashes[0] == hashes[1] != hashes[2]


def test_code_has_one_hash_in_any_process_and_folder(project):
    def hashed(folder, seed):
        script = (
            "from allweather.core.fingerprint import code_hash; from mine.main import Model\n"
            f"unused = {seed}; print(code_hash(Model(), lambda: Model))"
        )
        variables = os.environ | {"PYTHONHASHSEED": seed, "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, cwd=folder, env=variables, text=True).strip()

    first = hashed(project, "1")
    assert len(first) == 12
    assert hashed(shutil.copytree(project, project.with_name("b")), "2") == first
    (project / "late.py").write_text("")
    assert hashed(project, "1") != first


def defined(text):
    namespace = {"__name__": "__main__", "np": np, "torch": torch, "functools": functools}
    exec(text, namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    "text",
    [
        "f = lambda x: x * {}",
        "def f(x, gain={}): return x * gain",
        "def f(x, *, gain={}): return x * gain",
        "f = (lambda gain: lambda x: x * gain)({})",
        "GAINS = dict(a=[{}])\ndef f(x): return [x * GAINS[k] for k in 'a']",
        "def g(x): return x * {}\ndef f(x): return g(x) or f(x)",
        "f = functools.partial(np.multiply, {})",
        "w = np.full(5000, 1.0); w[2500] = {}\nf = w.dot",
        "f = torch.nn.Linear(1, 1, bias=False).bfloat16(); f.weight.data.fill_({})",
        "@torch.no_grad()\ndef f(x): return x * {}",
        "class A:\n def g(self): return self.gain\na = A(); a.gain = {}; f = a.g",
        "class A:\n @property\n def g(self): return {}\nclass f(A): pass",
        "class A:\n __slots__ = ('gain',)\nf = A(); f.gain = {}",
        "import types; m = types.ModuleType('m'); m.gain = {}\ndef f(): return m.gain",
    ],
)
def test_code_is_known_by_what_it_holds_and_reaches(text):
    one, same, other = (code_hash(defined(text.format(gain))) for gain in (2, 2, 3))
    assert one == same != other
    assert None not in (one, other)


def test_what_cannot_be_read_is_unknown_or_left_out():
    def made(gain):
        lock, rng = threading.Lock(), np.random.default_rng()
        return lambda: (lock, rng, gain)

    assert code_hash(made(1)) is None
    assert partial_hash(made(1)) == partial_hash(made(1)) != partial_hash(made(2))
