"""A bounded cache of arrays on disk, which processes share through memory maps."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from allweather.core.files import locked, replacing, short_hash

log = logging.getLogger(__name__)

MAX_BYTES = 4 * 2**30


def cache_folder() -> Path:
    """Returns ALLWEATHER_CACHE, or else `allweather` in the user's cache folder."""
    default = platformdirs.user_cache_dir("allweather", appauthor=False)
    return Path(os.environ.get("ALLWEATHER_CACHE") or default).expanduser()


def cached_array(key: str, make: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns what `make` gave for `key`, and calls it if that is not in the cache.

    The least recently used arrays make room. If the cache cannot be written, the array is
    returned all the same.
    """
    path = cache_folder() / "arrays" / f"{short_hash(key, 32)}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        with contextlib.suppress(OSError):
            os.utime(path)
        return array
    array = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.with_name(".lock"), wait=True), replacing(path) as scratch:
            _trim(path.parent, MAX_BYTES - array.nbytes)
            np.save(scratch, array, allow_pickle=False)
    except (OSError, NotImplementedError) as error:  # the latter: a file system without locks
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
