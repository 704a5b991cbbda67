"""The Python code that a job names, which is found without importing any."""

import logging
from collections.abc import Iterable
from pathlib import Path

from allweather.adapter.runtime import HUB_PREFIX
from allweather.core.imports import is_import
from allweather.corruptions.suites import named_code
from allweather.workflows.sweep.jobs import Job

log = logging.getLogger(__name__)

# Options that take a file or `module:name`.
_SOURCES = ("policy", "adapter", "guide")
# Options in which any colon names a module. A task may be Gymnasium's `module:Id-v0`.
_FUNCTIONS = ("task", "masks", "preprocess")


def is_code(value: object) -> bool:
    """Whether a value is `module:name`, and not a file or a source on the Hub."""
    text = str(value)
    return is_import(value) and not text.startswith(HUB_PREFIX) and not Path(text).exists()


def code_of(job: Job) -> list[str]:
    """Lists each `module:name` that a job imports."""
    options = job.options
    keys = () if job.command == "fit" else _FUNCTIONS  # its masks are a folder
    named = [options[key] for key in keys if ":" in (options.get(key) or "")]
    named += [options[key] for key in _SOURCES if is_code(options.get(key))]
    return list(dict.fromkeys([*named, *(c for suite in job.suites for c in named_code(suite))]))


def announce(file: Path, code: Iterable[str], dry_run: bool) -> None:
    """Says what code a sweep file names."""
    if not (names := ", ".join(dict.fromkeys(code))):
        return
    if dry_run:
        log.warning(
            "%s names Python code: %s. A dry run imports none, so it checks those jobs in part.",
            file,
            names,
        )
    else:
        log.warning("%s names Python code, which is now imported: %s.", file, names)
