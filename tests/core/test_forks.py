import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

START = """
import atexit, fcntl, os, sys, threading, time
from allweather.core.forks import Fork, can_fork
"""


def run(program, folder):
    command = [sys.executable, "-c", START + program]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=60)


def test_a_copy_answers_and_leaves_its_parents_locks_and_exit_alone(tmp_path):
    program = """
atexit.register(print, "exit")
lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
def shout():
    while text := os.read(0, 9):
        os.write(1, text.upper())
copy = Fork(shout)
os.write(copy.stdin.fileno(), b"rain")
print(copy.stdout.read(4))
lock.close()
fcntl.flock(open("lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
copy.stdin.close()
print(copy.wait(), Fork(lambda: 1 / 0).wait())
"""
    ended = run(program, tmp_path)
    assert ended.stdout.splitlines() == ["b'RAIN'", "0 1", "exit"]
    assert "ZeroDivisionError" in ended.stderr


def test_a_hung_copy_dies_with_its_parent(tmp_path):
    program = """
Fork(lambda: (os.write(1, b"!"), time.sleep(100))).stdout.read(1)
os.kill(os.getpid(), 9)
"""
    # A copy that lived on would hold the pipe of stderr open until the time-out.
    assert run(program, tmp_path).returncode == -9


def test_a_process_with_threads_is_not_copied(tmp_path):
    program = """
print(can_fork())
threading.Thread(target=time.sleep, args=(9,), daemon=True).start()
print(can_fork())
"""
    assert run(program, tmp_path).stdout.split() == ["True", "False"]
