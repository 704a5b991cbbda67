"""Filling the templates of the reports, each of which is one file with its pictures in it."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from allweather.core.files import write_text
from allweather.core.runs import REPORT

LEGEND_COLUMNS = 7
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


def embed(path: Path) -> str:
    """Returns a PNG, WebP or MP4 file as a data URI."""
    kind = "video" if path.suffix == ".mp4" else "image"
    return _data_uri(f"{kind}/{path.suffix[1:]}", path.read_bytes())


def to_uri(
    figure: Any, legend: Mapping[str, Any], fontsize: int = 10, columns: int = LEGEND_COLUMNS
) -> str:
    """Finishes a figure, with any legend above it."""
    import matplotlib

    if legend:
        style = {"ncols": columns, "frameon": False, "fontsize": fontsize}
        figure.legend(legend.values(), legend, loc="upper center", **style)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "allweather"}):  # or its ids would be random
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _data_uri("image/svg+xml", buffer.getvalue())


def _data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
