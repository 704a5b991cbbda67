"""Atomic writes, locks, JSON and TOML, hashes, and the format version of stored files."""

import contextlib
import errno
import fnmatch
import glob
import hashlib
import json
import logging
import os
import re
import secrets
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from allweather.core import interrupts
from allweather.core.errors import InputError
from allweather.core.locks import LOCK, BusyError, holding

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]

MAX_TOML_BYTES = 2**20


def to_json(content: Mapping[str, Any], indent: int | None = None) -> str:
    """Returns JSON. NumPy's numbers, which users pass as seeds and counts, become Python's."""
    return json.dumps(content, indent=indent, default=lambda value: value.tolist())


def make_folder(path: Path) -> None:
    """Makes a folder with its parents, if it is not there."""
    for part in (path, *path.parents):
        if part.is_file():
            raise InputError(f"{part} is a file, where the output needs a folder. Choose another.")
    path.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Makes this thread the one writer of a file. See `core.locks.holding`."""
    make_folder(path.parent)
    with holding(path.with_name(f".{path.name}{LOCK}"), path, wait) as abandoned:
        if abandoned:
            for scratch in path.parent.glob(_scratch_name(Path(glob.escape(path.name)), "?" * 8)):
                scratch.unlink(missing_ok=True)
        yield


@contextlib.contextmanager
def locked_folder(folder: Path, wait: bool = False) -> Iterator[None]:
    """Makes a folder, and this thread its one writer. Clears what a killed writer left in it."""
    make_folder(folder)
    with holding(folder / LOCK, folder, wait) as abandoned:
        if abandoned:
            _clear_scratch(folder)
        yield


def clear_abandoned(folder: Path) -> None:
    """Clears what a killed writer left in a folder, unless it is in use or cannot be written."""
    if (folder / LOCK).exists():
        with contextlib.suppress(InputError, OSError), locked_folder(folder):
            pass


def _clear_scratch(folder: Path) -> None:
    for root, subfolders, names in os.walk(folder):
        # A folder with a lock of its own is its own writer's to clear.
        subfolders[:] = [name for name in subfolders if not os.path.lexists(Path(root, name, LOCK))]
        for name in fnmatch.filter(names, f".?*{LOCK}"):
            with contextlib.suppress(BusyError), locked(Path(root, name[1 : -len(LOCK)])):
                pass


@contextlib.contextmanager
def claimed(path: Path, overwrite: bool) -> Iterator[None]:
    """Locks a command's output file for all its work, and refuses one that has appeared since."""
    with locked(path):
        check_replaceable(path, overwrite)
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Locks `path`, and yields a scratch path that takes its place only if the block finishes."""
    # The name is this writer's own, so that two never share a file even where there are no locks.
    scratch = path.with_name(_scratch_name(path, secrets.token_hex(4)))
    with locked(path):
        try:
            yield scratch
            sync(scratch)
            interrupts.check()  # code that has swallowed one may have given a wrong result
            scratch.replace(path)
        except OSError as error:
            if is_full_disk(error) and error.filename in (None, str(scratch)):
                error.filename = str(path)
            raise
        finally:
            scratch.unlink(missing_ok=True)


def is_full_disk(error: BaseException) -> bool:
    """Whether a write failed for want of room: on the disk, in a quota or under a size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _scratch_name(path: Path, token: str) -> str:
    return f".{path.stem}.{token}.partial{path.suffix}"


def walk(folder: Path, strict: bool = False) -> Iterator[tuple[Path, list[str], list[Path]]]:
    """Yields each folder, the names of its subfolders and its files, as `os.walk` does.

    Hidden names are passed over. Links are followed, but to no folder twice. A folder that cannot
    be listed is skipped, or refused if `strict`.
    """

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed ({error.strerror}). Move it.")

    visited = set()
    on_error = refuse if strict else None
    for root, subfolders, names in os.walk(folder, onerror=on_error, followlinks=True):
        parent = Path(root)
        if parent.resolve() in visited:
            subfolders.clear()
            continue
        visited.add(parent.resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield parent, subfolders, [parent / name for name in names if not name.startswith(".")]


def check_replaceable(path: Path, overwrite: bool) -> None:
    """Refuses, before any work is done, to write over a folder, or over a file unasked."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file name as the output.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")


def write_text(path: Path, text: str) -> None:
    """Replaces `path` atomically, in UTF-8."""
    # A name that the locale could not decode holds its bytes as surrogates.
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replaces `path` atomically."""
    write_text(path, to_json(content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore or delete it.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore or delete it.")
    return content


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a TOML file of at most 1 MiB, in UTF-8 or, as PowerShell writes it, UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_TOML_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a TOML file.")
    try:
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    """Adds one line to a JSON lines file, in place of any half-written last row."""
    interrupts.check()
    if path.exists() and path.stat().st_size:
        with path.open("rb") as ending:
            ending.seek(-1, os.SEEK_END)
            whole = ending.read() == b"\n"
        if not whole:
            write_rows(path, read_rows(path))
    with path.open("a", encoding="utf-8") as file:
        file.write(to_json(row) + "\n")


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Replaces a JSON lines file atomically."""
    write_text(path, "".join(to_json(row) + "\n" for row in rows))


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Reads a JSON lines file. A missing one is empty; a last row that was cut off is skipped."""
    data = path.read_bytes() if path.exists() else b""
    lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "replace"))
    rows = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            rows.append({**json.loads(line)})
        except (TypeError, ValueError):
            if number < len(lines):
                raise InputError(
                    f"Line {number} of {path} is not a JSON object. Remove it."
                ) from None
            log.warning("Skipped the half-written last row of %s.", path)
    return rows


def check_format(path: Path, found: object, supported: int) -> None:
    """Refuses a file whose format version is missing, or newer than this release reads."""
    if not isinstance(found, int):
        raise InputError(
            f"{path} has no format version, so allweather did not write it. If you did, add "
            f'"format": {supported}.'
        )
    if found > supported:
        raise InputError(
            f"{path} comes from a newer allweather (format {found}; this release reads up to "
            f"{supported}). Upgrade allweather to open it."
        )


def short_hash(content: str | bytes, digits: int = 12) -> str:
    """Returns the first hex digits of the content's SHA-256."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:digits]


def file_hash(path: Path) -> str:
    """Returns 12 hex digits of the file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def check_free(paths: Iterable[Path]) -> None:
    """Refuses files that another writer holds, or that lie in a folder that one holds."""
    folders = set()
    for path in paths:
        folders.add(path.parent)
        if os.path.lexists(path.with_name(f".{path.name}{LOCK}")):
            with locked(path):
                pass
    for folder in {above for one in folders for above in Path(os.path.realpath(one), LOCK).parents}:
        if os.path.lexists(folder / LOCK):
            with locked_folder(folder):
                pass


def sync(path: Path) -> None:
    """Waits until a file is on the disk. A full disk may show only then."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
