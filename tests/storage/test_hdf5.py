import signal
import sys

import h5py
import numpy as np
import pytest

from allweather.data import hdf5
from allweather.data.episodes import EpisodeFile, write_episodes

EPISODE = {"frames": np.arange(6).reshape(3, 2)}

FILLING = """
import os, pathlib, resource, numpy as np
from allweather.data.episodes import EpisodeFile, join_episodes, write_episodes

def write(path):
    with write_episodes(path, {}) as add:
        for _ in range(3):
            add({"frames": np.random.default_rng(0).random((40, 30)), "rewards": np.zeros(40)})

whole, path = pathlib.Path("whole.h5"), pathlib.Path("out.h5")
write(whole)
path.write_text("old")
for limit in range(0, whole.stat().st_size - 4000, 997):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for attempt in (write, lambda path: join_episodes(path, {}, [whole])):
        try:
            attempt(path)
        except OSError as error:
            print(error.strerror, error.filename, path.read_text(), *sorted(os.listdir()))
unfinished = EpisodeFile(whole).read()
next(unfinished)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a limit on the size of files")
def test_a_write_that_fails_at_any_byte_is_one_error_and_no_crash(python):
    result = python(FILLING)
    assert (result.returncode, result.stderr) == (0, "")
    lines = result.stdout.splitlines()
    assert len(lines) > 50
    assert set(lines) == {"File too large out.h5 old out.h5 script.py whole.h5"}


def test_an_interrupt_inside_hdf5_waits_for_it(tmp_path, monkeypatch):
    write = hdf5._UnfailingFile.write

    def interrupted(self, data):
        signal.raise_signal(signal.SIGINT)
        return write(self, data)

    monkeypatch.setattr(hdf5._UnfailingFile, "write", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), write_episodes(tmp_path / "a.h5", {}) as add:
        add(EPISODE)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert not list(tmp_path.iterdir())


def test_reading_takes_no_lock_and_suits_a_file_that_the_user_has_open(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    with write_episodes(path := tmp_path / "a.h5", {}) as add:
        add(EPISODE)
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        np.testing.assert_equal(list(EpisodeFile(path).read()), [EPISODE])
    with h5py.File(path):
        assert EpisodeFile(path).lengths == [3]
