"""Filling the templates of the reports, each of which is one self-contained file."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from allweather.core.files import write_text

REPORT = "report.html"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("allweather.reporting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(folder: Path, template: str, /, **values: Any) -> Path:
    """Writes a folder's report. Every value is escaped, so that users' text stays text."""
    write_text(folder / REPORT, _TEMPLATES.get_template(template).render(**values))
    return folder / REPORT


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def embed(path: Path) -> str:
    """Returns a PNG, WebP or MP4 file as a data URI."""
    kind = "video" if path.suffix == ".mp4" else "image"
    return data_uri(f"{kind}/{path.suffix[1:]}", path.read_bytes())
