import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from allweather import InputError
from allweather.core import files

WRITER = """
import pathlib, sys
from allweather.core import files
folder = pathlib.Path(sys.argv[1])
with files.locked_folder(folder), files.replacing(folder / sys.argv[2]) as scratch:
    scratch.write_text("half")
    print(flush=True)
    input()
"""


def start_writer(folder, name):
    command = [sys.executable, "-c", WRITER, folder, name]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def kill(process):
    process.kill()
    process.communicate()


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    (tmp_path / "a[1].txt").write_text("old")
    writer = start_writer(tmp_path, "a[1].txt")
    with pytest.raises(InputError, match=r"Another process is writing to .*a\[1\].txt"):
        files.write_text(tmp_path / "a[1].txt", "second")
    with pytest.raises(InputError, match="Another process"), files.locked_folder(tmp_path):
        pass
    kill(writer)
    assert (tmp_path / "a[1].txt").read_text() == "old"
    files.write_text(tmp_path / "a[1].txt", "new")
    assert contents(tmp_path) == {"a[1].txt": "new", ".allweather-lock": ""}


def test_a_folder_is_cleared_of_a_killed_writers_scratch_but_not_of_a_live_ones(tmp_path):
    kill(start_writer(tmp_path, "panels/1.png"))
    inner = start_writer(tmp_path / "job", "b.txt")
    with files.replacing(tmp_path / "c.txt") as scratch, ThreadPoolExecutor() as pool:
        scratch.write_text("whole")

        def reopen():
            with files.locked_folder(tmp_path):
                pass

        pool.submit(reopen).result()
    inner.communicate(b"\n")
    assert contents(tmp_path) == {"c.txt": "whole", "job/b.txt": "half"}


def test_an_output_that_appeared_after_the_first_check_is_not_replaced_unasked(tmp_path):
    (tmp_path / "a.txt").write_text("theirs")
    with pytest.raises(InputError, match="exists"), files.claimed(tmp_path / "a.txt", False):
        pass
    assert contents(tmp_path) == {"a.txt": "theirs"}


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_without_locks_writers_go_on_and_do_not_cross(number, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    path = tmp_path / "a.txt"

    def write_slowly():
        with files.replacing(path) as scratch, scratch.open("w") as file:
            with ThreadPoolExecutor() as pool:
                pool.submit(files.write_text, path, "second").result()
            file.write("first")

    with files.locked_folder(tmp_path), pytest.raises(FileNotFoundError):
        write_slowly()
    assert contents(tmp_path) == {"a.txt": "second"}
