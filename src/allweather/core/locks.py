"""Lock files, which exist only while an output is written, or after its writer was killed."""

import contextlib
import errno
import functools
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from allweather.core.errors import InputError

log = logging.getLogger(__name__)

LOCK = ".allweather-lock"
"""The name of a folder's lock file, and the ending of a file's."""

# NFS without its lock service, Lustre without `flock`, and Cray's DVS (524) answer with these.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, 524)
_held: set[tuple[int, int, Path]] = set()


class BusyError(InputError):
    """Another writer has the output."""


@contextlib.contextmanager
def holding(lock: Path, output: Path, wait: bool) -> Iterator[bool]:
    """Holds an output's lock, and yields whether its last holder was killed.

    If another process or thread has the lock, this waits or refuses. The thread that has it may
    take it again, as `harden` does when it runs `evaluate`. On a file system without locks, the
    block runs all the same.
    """
    import filelock

    holder = os.getpid(), threading.get_ident(), lock.resolve()
    if holder in _held:
        yield False
        return
    abandoned = lock.exists()
    with contextlib.ExitStack() as releasing:
        try:
            # A soft lock would outlive a job that is killed on another node.
            file = filelock.FileLock(lock, fallback_to_soft=False)
            releasing.enter_context(file.acquire(blocking=wait))
        except filelock.Timeout:
            raise BusyError(
                f"Another process is writing to {output}. Wait for it, or choose another output."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            _warn_of_no_locks()
            lock.touch()
        try:
            _held.add(holder)
            yield abandoned
        finally:
            _held.discard(holder)
            with contextlib.suppress(OSError):  # on Windows, filelock removes it on release
                lock.unlink()


@functools.cache
def _warn_of_no_locks() -> None:
    log.warning("This file system has no locks, so take care to run one command on each output.")
