"""Code from outside: optional packages, and users' modules and functions."""

import contextlib
import importlib
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from allweather.core.errors import AllweatherError, InputError

_PACKAGE = str(Path(__file__).parent.parent)
# What `pip install` is given for each module.
_SOURCES = {
    "av": "av",
    "huggingface_hub": "'allweather[hub]'",
    "lerobot": "lerobot",
    "msgpack": "'allweather[openpi]'",
    "onnx": "'allweather[onnx]'",
    "onnxruntime": "'allweather[onnx]'",
    "pyarrow": "'pyarrow<26'",  # later ones refuse NumPy 1
    "sb3_contrib": "sb3-contrib",
    "stable_baselines3": "'allweather[sb3]'",
    "submitit": "'allweather[slurm]'",
    "tensorboard": "'allweather[tensorboard]'",
    "transformers": "'allweather[sam]'",
    "websockets": "'allweather[openpi]'",
}


def require(module: str, purpose: str, otherwise: str = "") -> Any:
    """Imports an optional module, or says what needs it, how to get it and how to do without."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == module
        cause = "" if is_missing else f", which is installed but does not load ({error})"
        fix = f"Run `pip install {_SOURCES[module]}`{f', or {otherwise}' if otherwise else ''}"
        raise AllweatherError(f"{purpose} needs {module}{cause}. {fix}.") from None


def is_import(source: object) -> bool:
    """Whether `source` is text of the form `module:name`."""
    return isinstance(source, str) and bool(re.fullmatch(r"[\w.]+:\w+", source))


def callable_name(function: Any) -> str:
    """Names a function, a class or a partial as `module:name`."""
    inner = getattr(function, "func", function)
    return f"{inner.__module__}:{getattr(inner, '__name__', type(inner).__name__)}"


def import_object(source: str, kind: str) -> Any:
    """Imports `module:name`, looking in the current folder too."""
    module_name, _, name = source.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with wrap_user_errors(f"Importing the {kind} {source}"):
        return getattr(importlib.import_module(module_name), name)


@contextlib.contextmanager
def wrap_user_errors(what: str) -> Iterator[None]:
    """Turns an exception or an exit in a user's code into one line that says where it was."""
    try:
        yield
    except AllweatherError:  # it names its cause already
        raise
    except (Exception, SystemExit) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_external = not last.filename.startswith((_PACKAGE, "<"))
        place = f" ({last.filename}, line {last.lineno})" if is_external else ""
        did = f"raised {type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            did = "called sys.exit(), so the run did not finish. Make it return instead"
        raise InputError(f"{what} {did}{place}") from error
