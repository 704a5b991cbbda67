"""Child processes that inherit no GL or CUDA state, and do not run the user's script again."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any


def start_python(main: Callable[[], None], variables: Mapping[str, str], **streams: Any) -> Any:
    """Runs a module's function in a fresh interpreter, which reads a pipe. Returns its `Popen`."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {main.__module__} import {main.__name__}"
    return subprocess.Popen(
        [sys.executable, "-u", "-c", f"{code}; {main.__name__}()", *map(str, sys.path), ""],
        stdin=subprocess.PIPE,
        env={**os.environ, **variables},
        start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
        **streams,
    )
