"""Importing and calling users' code."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from allweather.core.errors import InputError

_PACKAGE = str(Path(__file__).parent.parent)


def import_object(source: str, kind: str) -> Any:
    """Imports `module:name`, looking in the current folder too."""
    module_name, _, name = source.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with wrap_user_errors(f"Importing the {kind} {source}"):
        return getattr(importlib.import_module(module_name), name)


@contextlib.contextmanager
def wrap_user_errors(what: str) -> Iterator[None]:
    """Turns an exception in a user's code into one line that says where it was raised."""
    try:
        yield
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_external = not last.filename.startswith((_PACKAGE, "<"))
        place = f" ({last.filename}, line {last.lineno})" if is_external else ""
        raise InputError(f"{what} raised {type(error).__name__}: {error}{place}") from error
