"""A bounded cache of arrays on disk, which processes share through memory maps."""

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

log = logging.getLogger(__name__)

MAX_BYTES = 4 * 2**30


def cache_folder() -> Path:
    """Returns ALLWEATHER_CACHE, or else `allweather` in the user's cache folder."""
    general = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ALLWEATHER_CACHE") or Path(general, "allweather")).expanduser()


def cached_array(key: str, make: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns what `make` gave for `key`, and calls it if that is not in the cache.

    The least recently used arrays make room. If the cache cannot be written, the array is
    returned all the same.
    """
    path = cache_folder() / "arrays" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        with contextlib.suppress(OSError):
            os.utime(path)
        return array
    array = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _trim(path.parent, MAX_BYTES - array.nbytes)
        # Other processes may be writing the same array, so each has a scratch file of its own.
        handle, scratch = tempfile.mkstemp(".npy", dir=path.parent)
        with os.fdopen(handle, "wb") as file:
            np.save(file, array, allow_pickle=False)
        Path(scratch).replace(path)
    except OSError as error:
        log.warning("The cache cannot be written (%s). Set ALLWEATHER_CACHE to a folder.", error)
    return array


def _trim(folder: Path, room: int) -> None:
    entries = []
    for path in folder.glob("*.npy"):
        with contextlib.suppress(FileNotFoundError):
            entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
