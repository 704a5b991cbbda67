"""Ctrl-C and SIGTERM, which stop a command wherever they land.

Python raises `KeyboardInterrupt` in whatever code runs next. A finaliser, a callback from C or a
bare `except` loses it there, and a call that hangs in C never gets it.
"""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

STATUS = 130
SIGNALS = (signal.SIGINT, signal.SIGTERM)
SECONDS_TO_STOP = 10.0
WATCHER = "allweather-signals"  # a thread that waits on a socket, and holds no lock
# Those whose handlers commonly raise. Job schedulers send the user signals.
_RAISING = [
    n for n in signal.Signals if n.name[3:] in ["INT", "TERM", "HUP", "ALRM", "USR1", "USR2"]
]
_SECONDS_BETWEEN_TRIES = 0.1

SAVE_AND_STOP = threading.Event()
"""Set when the machine is about to be taken away. A loop then saves, and is interrupted."""

_stopping = threading.Event()


def check() -> None:
    """Raises an interrupt that has come, unless the caller is tidying up after it."""
    if _stopping.is_set() and find_interrupt(sys.exception()) is None:
        raise KeyboardInterrupt


def find_interrupt(error: BaseException | None) -> KeyboardInterrupt | None:
    """Returns the interrupt that led to an error. Numba, for one, wraps it in a SystemError."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Raises `KeyboardInterrupt` in the block after either signal, again and again until it ends.

    If it has not ended after `SECONDS_TO_STOP`, the process does. Every writer bears that.
    """

    def on_signal(*_: object) -> None:
        _stopping.set()
        check()

    def on_unraisable(lost: Any) -> None:
        if find_interrupt(lost.exc_value) is None:
            report_unraisable(lost)

    report_unraisable, sys.unraisablehook = sys.unraisablehook, on_unraisable
    try:
        with _handled(SIGNALS, on_signal), _watched():
            yield
    finally:
        sys.unraisablehook = report_unraisable
        stopped = _stopping.is_set()
        _stopping.clear()
    if stopped:
        raise KeyboardInterrupt


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Holds back Python's signal handlers, for a block that no exception may land in."""
    numbers = []
    if threading.current_thread() is threading.main_thread():  # handlers run nowhere else
        numbers = [n for n in _RAISING if callable(signal.getsignal(n))]
    arrived = []
    try:
        with _handled(numbers, lambda number, _: arrived.append(number)):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


@contextlib.contextmanager
def _handled(numbers: Iterable[int], handler: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as restoring:
        for number in numbers:
            restoring.callback(signal.signal, number, signal.getsignal(number))
            signal.signal(number, handler)
        yield


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    """Runs `_watch`, which the interpreter tells of a signal even while the main thread is in C."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, name=WATCHER, args=(receiver, ended), daemon=True)
    watcher.start()
    previous = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    try:
        _spare_forks()
        yield
    finally:
        with deferred(), receiver, sender:
            ended.set()
            signal.set_wakeup_fd(previous)
            sender.shutdown(socket.SHUT_WR)
            watcher.join()


def _watch(receiver: socket.socket, ended: threading.Event) -> None:
    while (message := receiver.recv(1)) and message[0] not in SIGNALS:
        pass
    deadline = time.monotonic() + SECONDS_TO_STOP
    while not ended.wait(_SECONDS_BETWEEN_TRIES):
        if time.monotonic() > deadline:
            with contextlib.suppress(OSError):
                os.write(2, b"Interrupted, and ended by force.\n")
            os._exit(STATUS)
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


@functools.cache
def _spare_forks() -> None:
    """Keeps a signal to a fork, as of a user's `multiprocessing.Pool`, from this process."""
    if sys.platform == "win32":
        return
    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, SIGNALS)
    unblock = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, SIGNALS)

    def leave() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=leave)
