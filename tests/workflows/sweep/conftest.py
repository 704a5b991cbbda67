import importlib
import sys
from pathlib import Path

import pytest

from allweather.corruptions import operators


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a sweep file in a fresh current folder."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="grid.toml"):
        path = Path(name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def forget(tmp_path, monkeypatch):
    """Forgets the modules of the test's folder, as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def forget():
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        operators._import_operator.cache_clear()
        importlib.invalidate_caches()

    yield forget
    forget()
