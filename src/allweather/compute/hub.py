"""Fetching a weight file from the Hugging Face Hub."""

import re
from pathlib import Path

from allweather.core.errors import InputError
from allweather.core.extras import require

PREFIX = "hf:"
_FORM = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(/(?P<file>[^@]+))?(@(?P<revision>.+))?")


def download(source: str, default_file: str) -> Path:
    """Returns the local copy of `hf:owner/name[/file][@revision]`, from the Hub's cache."""
    parts = _FORM.fullmatch(source)
    if not parts:
        raise InputError(f"A Hub source is hf:owner/name[/file][@revision]; got {source!r}.")
    file = parts["file"] or default_file
    hub = require("huggingface_hub", source)
    try:
        return Path(hub.hf_hub_download(parts["repo"], file, revision=parts["revision"]))
    except Exception as error:
        raise InputError(
            f"{file} could not be fetched from {parts['repo']} ({type(error).__name__}). Check the "
            "names and the connection; a private repository needs HF_TOKEN."
        ) from error
