"""Copies of this process, which start at once where a fresh interpreter takes seconds."""

import ctypes
import gc
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from allweather.core.interrupts import WATCHER

_PR_SET_PDEATHSIG = 1


def can_fork() -> bool:
    """Whether a copy would be sound. A lock that another thread holds would stay held in it."""
    threads = [thread for thread in threading.enumerate() if thread.name != WATCHER]
    return sys.platform == "linux" and len(threads) == 1


class Fork:
    """Runs a function in a copy of this process, which has a `Popen`'s pipes, and dies with it."""

    def __init__(self, main: Callable[[], None]) -> None:
        (its_input, ours_to_write), (ours_to_read, its_output) = os.pipe(), os.pipe()
        # Python counts the idle pools of OpenMP and BLAS, which the copy leaves alone.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid == 0:
            _live(main, its_input, its_output)
        os.close(its_input)
        os.close(its_output)
        self.stdin, self.stdout = os.fdopen(ours_to_write, "wb"), os.fdopen(ours_to_read, "rb")

    def wait(self) -> int:
        """Returns its status, once it has ended."""
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # SIGCHLD is ignored, so no status is kept
            return 0


def _live(main: Callable[[], None], stdin: int, stdout: int) -> NoReturn:
    """Never returns into the parent's code, nor cleans up what is the parent's."""
    try:
        gc.freeze()
        os.setpgid(0, 0)  # Ctrl-C is for the parent, which then ends its children
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in filter(lambda n: callable(signal.getsignal(n)), signal.valid_signals()):
            signal.signal(number, signal.SIG_DFL)
        os.dup2(stdin, 0)
        os.dup2(stdout, 1)
        # It must not hold the parent's locks and pipes. The numbers stay taken, for their owners.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2}:  # noqa: PTH208
            os.dup2(nothing, descriptor)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        main()
        os._exit(0)
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(1)
